"""Every method on every kind of model. A method that cannot serve one refuses it by name."""

import collections
import dataclasses
import re
import types

import pytest
import timm
import torch
import torchvision
import transformers
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d, LayerNorm2d, RmsNorm2d
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d
from zoo import (
    ALL,
    CLASSES,
    KEEP_BATCHNORM_WEIGHTS,
    KEEP_THE_MODEL,
    LEARN_ALL_WEIGHTS,
    LEARNERS,
    ON_FEATURES,
    ON_STATISTICS,
    SOME,
    Wrapped,
    changed,
    convnet,
    eager,
    images,
    play,
    stream,
    weights,
)

import tipi

every_method = pytest.mark.parametrize("method", ALL)
every_learner = pytest.mark.parametrize("method", LEARNERS)


def refused(method, reason):
    return pytest.raises(tipi.TipiError, match=f"^{method} .*{reason}")


def adapted(model, method, batches=None, **options):
    adapter = eager(model, method, **options)
    before = weights(adapter)
    assert play(adapter, batches).isfinite().all()
    return changed(adapter, before)


@every_learner
def test_every_norm_layer_adapts_and_nothing_else(method):
    names = ["weight", "bias", "running_mean", "running_var"]
    # These two move the statistics themselves, not through the layer's training mode.
    names += [] if method in ("tipi-stream", "rotta") else ["num_batches_tracked"]
    names = names[2:] if method in KEEP_BATCHNORM_WEIGHTS else names
    expected = {f"{layer}.{name}" for layer in (1, 4) for name in names}
    if method in LEARN_ALL_WEIGHTS:
        expected |= dict(convnet().named_parameters()).keys()
    assert adapted(convnet(), method) == expected


@every_method
@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (BatchNormAct2d, lambda c: nn.Sequential(nn.BatchNorm2d(c), nn.ReLU())),
        (FrozenBatchNormAct2d, lambda c: nn.Sequential(nn.BatchNorm2d(c), nn.ReLU())),
        (FrozenBatchNorm2d, nn.BatchNorm2d),
        (nn.SyncBatchNorm, nn.BatchNorm2d),
    ],
    ids=["BatchNormAct2d", "FrozenBatchNormAct2d", "FrozenBatchNorm2d", "SyncBatchNorm"],
)
def test_kinds_of_batchnorm_adapt_as_the_plain_one(method, fused, plain):
    def answers(norm):
        model = convnet(norm).double()
        model[2] = model[5] = nn.Identity()  # leave the activation to the layer
        return play(eager(model, method), [*stream(), images(1), images()])

    torch.testing.assert_close(answers(fused), answers(plain))


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def reshaped(layer, *shape):
    return nn.Sequential(nn.Flatten(2), nn.Unflatten(2, shape), layer, nn.Flatten(2), Square())


class Square(nn.Module):
    def forward(self, x):
        return x.unflatten(2, (round(x.shape[2] ** 0.5), -1))


NORMS = {
    "LayerNorm": (lambda c: ChannelsLast(nn.LayerNorm(c)), {"weight", "bias"}),
    "RMSNorm": (lambda c: ChannelsLast(nn.RMSNorm(c)), {"weight"}),
    "LayerNorm2d": (LayerNorm2d, {"weight", "bias"}),
    "RmsNorm2d": (RmsNorm2d, {"weight"}),
    "GroupNorm": (lambda c: nn.GroupNorm(2, c), {"weight", "bias"}),
    "InstanceNorm": (lambda c: nn.InstanceNorm2d(c, affine=True), {"weight", "bias"}),
    "BatchNorm1d": (lambda c: reshaped(nn.BatchNorm1d(c), -1), {"weight", "running_var"}),
    "BatchNorm3d": (lambda c: reshaped(nn.BatchNorm3d(c), 2, 2, -1), {"weight", "running_var"}),
    "affine=False": (lambda c: nn.BatchNorm2d(c, affine=False), {"running_mean", "running_var"}),
    "no running statistics": (lambda c: nn.BatchNorm2d(c, track_running_stats=False), {"weight"}),
}


@every_method
@pytest.mark.parametrize("kind", NORMS)
def test_each_norm_adapts_what_it_has(method, kind):
    norm, expected = NORMS[kind]
    statistics = {name for name in expected if name.startswith("running")}
    if method in ON_STATISTICS and not statistics:
        with refused(method, "BatchNorm statistics"):
            eager(convnet(norm), method)
        return
    moved = {name.rpartition(".")[2] for name in adapted(convnet(norm), method)}
    if method in KEEP_THE_MODEL:
        assert not moved
    else:
        assert moved >= (
            statistics if statistics and method in ("bn", *KEEP_BATCHNORM_WEIGHTS) else expected
        )


@every_learner
def test_a_layer_used_twice(method):
    shared = nn.BatchNorm2d(8)
    moved = adapted(convnet(lambda c: shared), method, [*stream(), images(1), images(1)])
    assert "1.running_mean" in moved
    assert ("1.weight" in moved) == (method not in KEEP_BATCHNORM_WEIGHTS)


@every_learner
def test_no_norm_layer_names_the_remedy_which_works(method):
    model = convnet(lambda c: nn.Identity())
    with refused(method, "no norm layer.*parameters='features'"):
        eager(model, method, **{"parameters": "norm"} if method in LEARN_ALL_WEIGHTS else {})
    assert adapted(model, method, parameters="features") == {
        "0.weight",
        "0.bias",
        "3.weight",
        "3.bias",
    }
    assert adapted(model, method, parameters=["3.*"]) == {"3.weight", "3.bias"}


Pair = collections.namedtuple("Pair", "scores extra")


@dataclasses.dataclass
class Record:
    extra: torch.Tensor
    logits: torch.Tensor


OUTPUTS = {
    "tuple": (lambda z: (z, z[:, :2]), lambda out: out[0]),
    "features first": (lambda z: [z[:, :3] * 2, z], lambda out: out[1]),
    "loss first": (lambda z: (z.mean(), z), lambda out: out[1]),
    "namedtuple": (lambda z: Pair(z, None), lambda out: out.scores),
    "dict": (lambda z: {"aux": -z, "logits": z}, lambda out: out["logits"]),
    "object": (lambda z: types.SimpleNamespace(logits=z), lambda out: out.logits),
    "dataclass": (lambda z: Record(-z, z), lambda out: out.logits),
    "ModelOutput": (
        lambda z: transformers.modeling_outputs.ImageClassifierOutput(logits=z),
        lambda out: out.logits,
    ),
}


@every_method
@pytest.mark.parametrize("kind", OUTPUTS)
def test_containers_come_back_in_their_own_type(method, kind):
    wrap, unwrap = OUTPUTS[kind]
    adapter, plain = eager(Wrapped(wrap), method), eager(convnet(), method)
    batches = stream()
    batches[1][0] = torch.nan
    for x in [*batches, images(0)]:
        output = adapter(x)
        assert type(output) is type(wrap(torch.zeros(1, CLASSES)))
        if (method, kind) != ("tipi-stream", "loss first"):  # which it answers in one pass
            torch.testing.assert_close(unwrap(output), plain(x), equal_nan=True)


@pytest.mark.parametrize("width", [3, CLASSES])
def test_ambiguous_output_names_the_remedy_which_works(width):
    model = Wrapped(lambda z: {"colour": -z[:, :width], "shape": z[:, :width]})
    with pytest.raises(tipi.TipiError, match="output="):
        tipi.adapt(model)(images())
    adapter = tipi.adapt(model, output=lambda out: out["shape"], image_drift=0)
    assert adapter(5 * images(16))["shape"].shape == (16, width)
    assert adapter.status().updates == 1


def serves(method, model, task, *, methods, reason):
    if method not in methods:
        with refused(method, reason):
            eager(model, method, task=task)(images())
        return
    moved = adapted(model, method, task=task)
    learned = "running_mean" if method in KEEP_BATCHNORM_WEIGHTS else "weight"
    assert any(name.endswith(learned) for name in moved) == (method in LEARNERS)
    assert eager(model, method, task=task)(images()).shape == model(images()).shape


@every_method
@pytest.mark.parametrize("task", ["classification", "dense"])
def test_dense_logits(method, task):
    model = nn.Sequential(*convnet()[:6], nn.Conv2d(8, CLASSES, 1))
    methods = ("source", *ON_STATISTICS, "tent", "tipi", "tipi-stream")
    serves(method, model, task, methods=methods, reason="class logits|linear head")


@every_method
@pytest.mark.parametrize("outputs", [1, 3])
def test_multilabel(method, outputs):
    model, methods = (
        convnet(outputs=outputs),
        ("source", *ON_STATISTICS, "tent", "tipi", "tipi-stream"),
    )
    serves(method, model, "multilabel", methods=methods, reason="the task is multilabel")


@every_method
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(method, outputs):
    model = Wrapped(lambda z: z.squeeze(1), convnet(outputs=outputs))
    methods = ("source", *ON_STATISTICS, "tipi", "tipi-stream")
    serves(method, model, "regression", methods=methods, reason="is regression")


@pytest.mark.parametrize("method", [*LEARNERS, *ON_FEATURES])
@pytest.mark.parametrize("model", [convnet(outputs=1), Wrapped(lambda z: z[:, 0])])
def test_one_output_is_never_put_through_a_softmax(method, model):
    with pytest.raises(tipi.TipiError, match=r"one output.*task='multilabel'"):
        eager(model, method)(images())


@every_method
@pytest.mark.parametrize("head", [torch.softmax, torch.log_softmax])
def test_probabilities_get_no_second_softmax(method, head):
    adapter = eager(Wrapped(lambda z: head(z, 1)), method)
    if method in ("roid", "cotta", *ON_FEATURES):
        with refused(method, "raw logits, but the model returns (log-)?probabilities"):
            play(adapter)
    else:
        torch.testing.assert_close(play(adapter), head(play(eager(convnet(), method)), 1))


@pytest.mark.parametrize("method", ["tent", "tipi"])
def test_a_sigmoid_gets_no_second_sigmoid_and_no_softmax(method):
    model = Wrapped(lambda z: z.sigmoid().view(len(z), -1))
    expected = play(eager(convnet(), method, task="multilabel")).sigmoid()
    torch.testing.assert_close(play(eager(model, method, task="multilabel")), expected)
    with pytest.raises(tipi.TipiError, match="ends in a sigmoid"):
        eager(model, method)(images())


@pytest.mark.parametrize("method", ["tent", "tipi"])
@pytest.mark.parametrize("tokens", [4, CLASSES])
def test_token_logits_have_their_classes_last(method, tokens):
    trunk = nn.Sequential(*convnet()[:6], nn.Flatten(2), nn.AdaptiveAvgPool1d(tokens))
    linear, convolution = nn.Linear(8, CLASSES), nn.Conv1d(8, CLASSES, 1)
    convolution.weight.data, convolution.bias = linear.weight.data[..., None], linear.bias
    last = play(eager(nn.Sequential(Wrapped(lambda z: z.mT, trunk), linear), method))
    torch.testing.assert_close(last.mT, play(eager(nn.Sequential(trunk, convolution), method)))


@every_method
def test_dropout_and_stochastic_depth_are_off(method):
    noisy = convnet()
    noisy[2] = nn.Sequential(nn.ReLU(), nn.Dropout(), torchvision.ops.StochasticDepth(0.5, "row"))
    assert torch.equal(play(eager(noisy.train(), method)), play(eager(convnet(), method)))


def compiled(model):
    return torch.compile(model, backend="eager")  # which needs no C++ compiler


def compiled_forward(model):
    model.forward = compiled(model.forward)
    return model


def compiled_inside(model):
    model[1] = compiled(model[1])
    return model


@pytest.mark.parametrize("method", SOME)
@pytest.mark.parametrize("wrap", [nn.DataParallel, compiled, compiled_inside, compiled_forward])
def test_wrappers(method, wrap):
    assert torch.equal(play(eager(wrap(convnet()), method)), play(eager(convnet(), method)))


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_learns_as_float32_does(method, dtype):
    batches = [x.to(dtype) for x in stream()]
    expected = play(eager(convnet().to(dtype).float(), method), [x.float() for x in batches])
    answers = play(eager(convnet().to(dtype), method), batches)
    assert answers.dtype == dtype
    assert torch.equal(answers, expected.to(dtype))


@every_method
def test_the_callers_model_is_unchanged(method):
    model = convnet().train()
    before, layers = weights(model), list(model.modules())
    adapter = eager(model, method)
    play(adapter)
    adapter.double().load_state_dict({n: t + 1 for n, t in weights(adapter).items()})

    assert not changed(model, before)
    assert list(model.modules()) == layers
    assert all(m.training and not m._forward_pre_hooks for m in layers)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert model[0].weight.dtype == torch.float32


@every_method
def test_a_model_that_changes_its_input_in_place(method):
    def model(inplace):
        return nn.Sequential(nn.LeakyReLU(0.5, inplace), *convnet())

    x = images()
    assert torch.equal(eager(model(True), method)(x), eager(model(False), method)(x))
    assert torch.equal(x, images())


class Called(nn.Module):
    """A layer that is called as `how(layer, x)`."""

    def __init__(self, how, layer):
        super().__init__()
        self.how, self.layer = how, layer

    def forward(self, x):
        self.last = self.how(self.layer, x)  # as models that expose their features do
        return self.last


CALLS = {
    "checkpointed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "by keyword": lambda layer, x: layer(input=x),
    "through a view": lambda layer, x: layer(x.view(len(x), -1).view(x.shape)),
}


@every_method
@pytest.mark.parametrize("how", CALLS)
def test_ways_to_call_a_norm_layer(method, how):
    batches = [*stream(), images(1), images()]
    adapter = eager(convnet(lambda c: Called(CALLS[how], nn.BatchNorm2d(c))), method)
    plain = eager(convnet(), method)
    torch.testing.assert_close(play(adapter, batches), play(plain, batches))
    assert adapter.status() == plain.status()
    torch.testing.assert_close(play(adapter.fork()), play(plain))


@every_method
def test_a_model_that_squeezes_its_output(method):
    batches = [images(2), images(2, seed=1), images(1)]
    batches[1][0] = torch.nan
    adapter, plain = eager(Wrapped(torch.squeeze), method), eager(convnet(), method)
    for x in batches:
        torch.testing.assert_close(adapter(x), plain(x).squeeze(), equal_nan=True)


@every_method
def test_buffers_that_the_model_changes_are_state_too(method):
    model = convnet()
    model[2] = torch.ao.quantization.FakeQuantize()
    adapter = eager(model, method)
    fresh = weights(adapter)
    adapter.predict(50 * images())
    adapter(images(0))
    assert not changed(adapter, fresh)
    play(adapter)
    assert "2.scale" in changed(adapter, fresh)
    adapter.reset()
    assert not changed(adapter, fresh)


@every_method
def test_reset_keeps_tied_buffers_tied(method):
    model = convnet()
    model[4].running_mean = model[1].running_mean
    model[2] = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)  # resizes its buffers
    adapter = eager(model, method)
    first = play(adapter)
    adapter.reset()
    assert not changed(adapter, weights(eager(model, method)))
    assert torch.equal(play(adapter), first)


def test_a_tied_head_is_no_part_of_the_features():
    model = nn.Sequential(nn.EmbeddingBag(9, 8), nn.LayerNorm(8), nn.Linear(8, 9))
    model[2].weight = model[0].weight
    moved = adapted(model, "tent", [torch.arange(8).view(2, 4)], parameters="features")
    assert moved == {"1.weight", "1.bias"}


def test_a_slice_of_the_logits_cannot_be_rewritten():
    with pytest.raises(tipi.TipiError, match="whole tensor"):
        tipi.adapt(convnet(), "roid", output=lambda z: z[:, :3])(images())


def test_a_transformation_keeps_the_layout_that_view_relies_on():
    model = nn.Sequential(Called(CALLS["through a view"], nn.Identity()), *convnet())
    assert "2.weight" in adapted(model, "tipi", transformations=lambda x: x.transpose(2, 3))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_weight_norm():
    model = convnet()
    nn.utils.weight_norm(model[0])
    assert "1.weight" in adapted(model, "tipi")


@every_method
def test_inputs_that_are_not_images(method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, CLASSES))
    rows = [x.flatten(1)[:, :6] for x in [*stream(), images(1)]]
    if method in ("deyo", "roid", "cotta", "rotta", "spa"):
        with refused(method, "images"):
            adapted(model, method, rows)
    else:
        learned = "1.running_mean" if method in KEEP_BATCHNORM_WEIGHTS else "1.weight"
        assert (learned in adapted(model, method, rows)) == (method in LEARNERS)


def test_token_inputs_cannot_be_perturbed_but_can_be_learned_from():
    model = nn.Sequential(nn.EmbeddingBag(9, 8), nn.LayerNorm(8), nn.Linear(8, CLASSES))
    tokens = [torch.arange(8).view(2, 4)]
    with refused("tipi", "floating-point inputs"):
        adapted(model, "tipi", tokens)
    assert adapted(model, "tent", tokens) == {"1.weight", "1.bias"}


def hugging_face(kind, **config):
    return transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **config)
    )


TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
ARCHITECTURES = {
    "timm resnet": lambda: timm.create_model("test_resnet", num_classes=CLASSES),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=CLASSES),
    "timm convnext": lambda: timm.create_model("test_convnext", num_classes=CLASSES),
    "timm vit": lambda: timm.create_model("test_vit", num_classes=CLASSES, img_size=32),
    "torchvision resnet": lambda: torchvision.models.resnet.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=CLASSES
    ),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=CLASSES),
    "transformers resnet": lambda: hugging_face("resnet", hidden_sizes=[8, 16], depths=[1, 1]),
    "transformers vit": lambda: hugging_face(
        "vit", image_size=32, intermediate_size=16, **TINY_VIT
    ),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    torch.manual_seed(0)
    return ARCHITECTURES[request.param]().eval()


@every_method
def test_real_architectures(method, architecture):
    has_statistics = any("running_mean" in name for name in architecture.state_dict())
    if method in ON_STATISTICS and not has_statistics:
        with refused(method, "BatchNorm statistics"):
            eager(architecture, method)
        return
    adapter = eager(architecture, method)
    before = weights(adapter)
    for x in (images(18 if method == "tipi-stream" else 6, 32), images(1, 32, seed=1)):
        output, expected = adapter(x), architecture(x)
        assert type(output) is type(expected)
        logits = getattr(output, "logits", output)
        assert logits.shape == (len(x), CLASSES)
        assert logits.isfinite().all()

    moved = changed(adapter, before)
    norms = {
        n for n, m in architecture.named_modules() if re.search("(Batch|Layer)Norm", str(type(m)))
    }
    assert {name.rpartition(".")[0] for name in moved} <= norms or method in LEARN_ALL_WEIGHTS
    assert bool(moved) == (method not in KEEP_THE_MODEL)
    if method == "bn":
        assert {f"{name}.running_mean" for name in norms} <= moved


@pytest.mark.parametrize("method", ["tent", "tipi"])
def test_all_53_norm_layers_of_resnet50_adapt(method):
    moved = adapted(
        torchvision.models.resnet50(num_classes=CLASSES), method, [images(4, 32)], optimizer="adam"
    )
    assert sum(name.endswith("running_mean") for name in moved) == 53
    assert sum(name.endswith("weight") for name in moved) == 53


def test_torchvision_segmenter():
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    adapter = tipi.adapt(model, task="dense")
    assert adapter(images(16, 32))["out"].shape == (16, 21, 32, 32)
    assert adapter.status().updates == 1


def test_timm_models_carry_their_normalization():
    normalization = tipi.adapt(ARCHITECTURES["timm vit"]()).network.normalization
    assert normalization.mean == normalization.std == (0.5, 0.5, 0.5)
