"""The way back to a plain model, under every method."""

import pickle

import pytest
import timm
import torch
import transformers
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from zoo import (
    CLASSES,
    EXPORTED,
    assert_same_future,
    changed,
    convnet,
    eager,
    images,
    play,
    stream,
    weights,
)

import tipi

every_method = pytest.mark.parametrize("method", EXPORTED)
BY_BATCH = ("bn", "tent", "eata", "sar", "deyo", "roid", "cotta", "spa", "zerosiam", "lame")
WEIGHTS_ALONE = {"tipi-stream": {"filter_rate": 0}}


def used(model, method, **options):
    adapter = eager(model, method, **options)
    play(adapter, [*stream(5), images(1)])
    return adapter


def traits(model):
    """All about a model but its values."""
    tensors = {
        n: (type(t), t.dtype, t.requires_grad) for n, t in model.state_dict(keep_vars=True).items()
    }
    plain = (bool, int, float, str, type(None))
    layers = {
        path: (
            type(layer),
            {name: value for name, value in vars(layer).items() if isinstance(value, plain)},
            {name: len(value) for name, value in vars(layer).items() if isinstance(value, dict)},
        )
        for path, layer in model.named_modules()
    }
    return tensors, layers


NORMS = {
    "BatchNorm": lambda c: nn.BatchNorm2d(c, momentum=0.3),
    "cumulative": lambda c: nn.BatchNorm2d(c, momentum=None),
    "fused": BatchNormAct2d,
    "frozen": FrozenBatchNorm2d,
}


@every_method
@pytest.mark.parametrize("norm", NORMS)
def test_the_export_is_the_users_model_with_new_values(method, norm):
    model = convnet(NORMS[norm])
    model[0].requires_grad_(False)
    adapter = used(model, method, **WEIGHTS_ALONE.get(method, {}))
    with torch.inference_mode():
        plain = adapter.export(per_sample=True)
    assert traits(plain) == traits(model)
    assert b"tipi" not in pickle.dumps(plain)
    assert bool(changed(plain, weights(model))) == (method not in ("source", "lame"))  # no state

    fresh, x = convnet(NORMS[norm]), images(seed=9)
    fresh.load_state_dict(plain.state_dict(), strict=True)
    alone = torch.cat([adapter.predict(sample) for sample in x.split(1)])
    torch.testing.assert_close(plain(x), alone)
    torch.testing.assert_close(fresh(x), alone)
    plain(x).sum().backward()


@every_method
def test_it_predicts_as_the_adapter_does_or_says_why_not(method):
    adapter, x = used(convnet(), method), images(seed=9)
    if method in BY_BATCH:
        assert not torch.allclose(adapter.export(per_sample=True)(x), adapter.predict(x))
        with pytest.raises(tipi.TipiError, match=f"^{method}.*written as weights.*per_sample"):
            adapter.export()
    else:
        torch.testing.assert_close(adapter.export()(x), adapter.predict(x))


@pytest.mark.parametrize("method", [name for name in EXPORTED if name not in ("bn", "lame")])
def test_without_batchnorm_only_roids_correction_needs_the_batch(method):
    model, x = convnet(lambda c: nn.GroupNorm(2, c)), images(seed=9)
    adapter = used(model, method, **{"prior_correction": False} if method == "roid" else {})
    torch.testing.assert_close(adapter.export()(x), adapter.predict(x))
    if method == "roid":
        with pytest.raises(tipi.TipiError, match="written as weights"):
            used(model, method).export()


def test_results_that_are_no_weights():
    with pytest.raises(tipi.TipiError, match=r"prior.*written as weights"):
        used(convnet(), "bn", prior=16).export(per_sample=True)
    tied = nn.Sequential(nn.EmbeddingBag(9, 8), nn.Linear(8, 9))
    tied[1].weight = tied[0].weight
    normed = convnet()
    nn.utils.parametrizations.weight_norm(normed[8])
    for model in (tied, normed):
        with pytest.raises(tipi.TipiError, match=r"prototypes.*written as weights"):
            tipi.adapt(model, "t3a").export()


@every_method
def test_the_export_and_the_adapter_go_their_own_ways(method):
    adapter, twin = used(convnet(), method), used(convnet(), method)
    for tensor in adapter.export(per_sample=True).state_dict().values():
        tensor.zero_()
    plain = adapter.export(per_sample=True)
    before = weights(plain)
    assert_same_future(adapter, twin)
    assert not changed(plain, before)


@every_method
def test_types_are_the_models_own_until_the_adapter_is_converted(method):
    model = convnet().bfloat16()
    model[1].float()  # as mixed precision leaves norm layers
    adapter, x = used(model, method), images(1).bfloat16()
    plain = adapter.export(per_sample=True)
    assert traits(adapter.export(per_sample=True, input_filter=False)) == traits(model)
    torch.testing.assert_close(plain(x), adapter.predict(x), atol=0.1, rtol=0.05)
    assert traits(adapter.double().export(per_sample=True, input_filter=False)) == traits(
        model.double()
    )


def test_the_users_hooks_stay_and_wrappers_go():
    model = convnet().train()
    model[1].register_forward_pre_hook(lambda _, args: 2 * args[0])
    adapter = used(nn.DataParallel(model), "tipi")
    assert traits(adapter.export()) == traits(model.eval())
    torch.testing.assert_close(adapter.export()(images()), adapter.predict(images()))


def test_a_fork_and_a_pickled_adapter_export_without_hooks():
    adapter = used(convnet(), "tipi")
    for other in (adapter.fork(), pickle.loads(pickle.dumps(adapter))):
        assert traits(other.export()) == traits(convnet())
        assert_same_future(other, adapter.fork())


def hugging_face():
    config = transformers.ResNetConfig(num_labels=CLASSES, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    "build", [lambda: timm.create_model("test_efficientnet", num_classes=CLASSES), hugging_face]
)
def test_real_architectures_under_the_default_method(build):
    torch.manual_seed(0)
    adapter, x = tipi.adapt(build()), images(4, 32, seed=9)
    for seed in range(5):
        adapter(images(8, 32, seed=seed))
    fresh, exported = build().eval(), adapter.export()
    assert type(exported) is type(fresh)
    torch.testing.assert_close(exported(x), adapter.predict(x))
    with pytest.raises(RuntimeError, match="input_filter"):  # so it is never dropped in silence
        fresh.load_state_dict(exported.state_dict())
    fresh.load_state_dict(adapter.export(input_filter=False).state_dict())


def test_an_export_that_is_adapted_again_keeps_both_filters():
    adapter = used(used(convnet(), "tipi-stream").export(), "tipi-stream")
    twice = pickle.loads(pickle.dumps(adapter.export()))
    assert len([name for name in twice.state_dict() if "input_filter" in name]) == 2
    torch.testing.assert_close(twice(images(seed=9)), adapter.predict(images(seed=9)))
