import subprocess
import sys
from dataclasses import dataclass

import pytest
import timm
import torch
from timm.layers import LayerNorm2d
from torch import nn
from zoo import Wrapped, convnet, eager, images, play

import tipi
from tipi.core.layers import choose_parameters
from tipi.methods import (
    METHODS,
    PRESETS,
    Deyo,
    Eata,
    Learner,
    Tent,
    Tipi,
    TransformationSet,
    configure,
)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_method_takes_every_preset(method, preset):
    assert play(tipi.adapt(convnet(), method, preset=preset)).isfinite().all()


def test_the_defaults():
    assert tipi.adapt(convnet()).method == configure("tipi-stream", "cifar10")
    assert configure("tipi") == configure("tipi", "imagenet") == Tipi()


@pytest.mark.parametrize("preset", PRESETS)
def test_the_papers_presets_fix_the_rivals_rate_and_margin(preset):
    small = preset in ("cifar10", "cifar100", "digits")
    optimizer, rate, fisher_weight = ("adam", 0.001, 1) if small else ("sgd", 0.00025, 2000)
    assert configure("tent", preset) == Tent(optimizer=optimizer, rate=rate)
    assert configure("eata", preset) == Eata(
        optimizer=optimizer, rate=rate, fisher_weight=fisher_weight
    )
    assert configure("deyo", preset) == Deyo(optimizer=optimizer, drop_margin=0.2)


NORMS = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(2, channels),
    "layer": LayerNorm2d,
}


@pytest.mark.parametrize(
    ("method", "norm", "samples", "rate"),
    [
        ("tent", "batch", 64, 0.00025),
        ("tent", "batch", 8, 0.00025 / 4),
        ("tent", "group", 1, 0.00025 / 32),
        ("tent", "layer", 128, 0.002),
        ("eata", "batch", 8, 0.00025 / 4),
        ("eata", "layer", 1, 0.001 / 64),
        ("sar", "group", 1, 0.00025 / 16),
        ("deyo", "layer", 32, 0.0005),
    ],
)
def test_without_a_preset_the_rate_follows_the_model_and_the_batch(method, norm, samples, rate):
    def learned(**options):
        adapter = eager(convnet(NORMS[norm]).double(), method, **options)
        adapter(images(samples))
        assert adapter.status().updates == 1
        return adapter.network.state.weights()

    assert configure(method).rate is None
    torch.testing.assert_close(learned(rate=None), learned(rate=rate), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("norm", "margin", "other"), [("batch", 0.3, 0.2), ("group", 0.2, 0.3)])
def test_without_a_preset_deyos_margin_follows_the_model(norm, margin, other):
    def skipped(**options):
        model = convnet(NORMS[norm])
        model[8].weight.data *= 8
        adapter = tipi.adapt(model, "deyo", entropy_margin=1.1, **options)
        adapter(images(200))
        return adapter.status().skipped

    assert skipped() == skipped(drop_margin=margin) != skipped(drop_margin=other)


def test_options_override_the_preset_and_the_settings_object():
    assert configure("tent", "cifar10", rate=0.5) == Tent(optimizer="adam", rate=0.5)
    assert tipi.adapt(convnet(), Tent(rate=0.5), steps=2).method == Tent(rate=0.5, steps=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "tnet"}, "no method 'tnet'; choose from bn, .*tipi"),
        ({"preset": "mnist"}, "no preset 'mnist'; choose from cifar10"),
        ({"method": Tent(), "preset": "cifar10"}, "pass the method's name"),
        ({"task": "ranking"}, "no task 'ranking'"),
        ({"lr": 0.1}, "no option lr; its options are .*rate_per_sample"),
        ({"radius": -1}, "radius must be a number from 0"),
        ({"radius": float("nan")}, "radius must be a number from 0"),
        ({"steps": 0}, "steps must be a whole number from 1"),
        ({"steps": 1.5}, "steps must be a whole number from 1"),
        ({"divergence": "kl"}, "must be 'reverse-kl' or 'forward-kl'"),
        ({"transformations": "crops"}, "must be 'ball' or 'augmentations'"),
        ({"parameters": ["1.*", "fc.*"]}, r"no parameter of the model matches \['fc.\*'\]"),
        ({"normalization": (0.5, 0)}, "std above 0"),
        ({"normalization": 0.5}, r"\(mean, std\)"),
        ({"output": "logits"}, "give a function"),
        ({"method": "tipi-stream", "window": 200}, "horizon at least window"),
        ({"method": "tipi-stream", "effort": 2}, "at most 1"),
        ({"seed": None}, "seed must be a whole number"),
        ({"source_data": [images()]}, "tipi does not use source_data"),
        ({"method": "eata", "source_data": []}, "source_data is empty"),
        ({"method": "eata", "source_data": [images() / 0]}, "finite tensors"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(tipi.TipiError, match=message):
        tipi.adapt(convnet(), **{"method": "tipi"} | arguments)


def test_t3a_refuses_a_head_that_does_not_give_the_logits():
    with pytest.raises(tipi.TipiError, match="t3a needs a linear head"):
        tipi.adapt(Wrapped(lambda z: 2 * z), "t3a")(images())


@pytest.mark.parametrize(
    ("name", "frozen"),
    [("resnet18", {"layer4"}), ("vit_tiny_patch16_224", {"9", "10", "11", "norm"})],
)
def test_the_layers_that_sar_leaves_frozen(name, frozen):
    with torch.device("meta"):
        model = timm.create_model(name)
    left = set(choose_parameters(model, "norm")) - set(choose_parameters(model, "shallow-norm"))
    assert {name.removeprefix("blocks.").split(".")[0] for name in left} == frozen


def test_only_the_learning_parameters_ask_for_gradients():
    adapter = eager(convnet(), "tipi-stream")
    play(adapter)
    asking = {name for name, p in adapter.network.model.named_parameters() if p.requires_grad}
    assert asking == {"1.weight", "1.bias", "4.weight", "4.bias"}


def test_a_users_transformations():
    class Mirror(TransformationSet):
        def worst(self, search):
            return search.x.flip(3)

    def answers(transformations):
        return play(eager(convnet(), "tipi", transformations=transformations))

    assert torch.equal(answers(Mirror()), answers(lambda x: x.flip(3)))
    assert torch.equal(answers(Mirror()), answers([lambda x: x, lambda x: x.flip(3)]))
    for other in ("ball", "augmentations", lambda x: x):
        assert not torch.allclose(answers(Mirror()), answers(other))


def test_a_users_method():
    @dataclass(frozen=True, kw_only=True)
    class Entropy(Learner):
        def learn(self, step):
            prediction = self.observe(step)
            loss = -(prediction.probabilities * prediction.log_probabilities).sum(1).mean()
            self.descend(step, step.gradient(loss), rate=0.1)
            return prediction

    expected = play(tipi.adapt(convnet(), "tent", rate=0.1))
    torch.testing.assert_close(play(tipi.adapt(convnet(), Entropy())), expected)


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import tipi.cli", {"torch", "numpy", "safetensors", "PIL", "pydantic"}),
        ("from tipi import adapt", {"torchvision", "timm", "PIL", "scipy", "typer", "pydantic"}),
    ],
)
def test_imports_stay_light(statement, absent):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tipi" in loaded
    assert not absent & set(loaded)
