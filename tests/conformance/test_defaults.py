"""`tipi.adapt(model)` as users call it, with no setting changed, on every kind of model and call.

Each kind wraps one trained model, so each must learn from a real shift as that model does.
"""

import copy
import pickle
from collections import namedtuple

import pytest
import torch
from digits import CLEAN, DARK, accuracy, recovered, trained
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import Wrapped, changed, weights

import tipi

Pair = namedtuple("Pair", "scale image")


class Calling(nn.Module):
    """A model whose whole forward pass is `function(model, *arguments)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.model = function, copy.deepcopy(trained(0))

    def forward(self, *args, **kwargs):
        return self.function(self.model, *args, **kwargs)


class Tapped(nn.Module):
    """A hook's closure hands the features to the head."""

    def __init__(self):
        super().__init__()
        model, taps = copy.deepcopy(trained(0)), {}
        self.body, self.head, self.taps = model[:-1], model[-1], taps
        self.body.register_forward_hook(lambda layer, x, out: taps.update(features=out))

    def forward(self, x):
        self.body(x)
        return self.head(self.taps["features"])


class Image(torch.Tensor):
    pass


def in_place(model, x):
    logits = model(x).exp()
    logits /= logits.sum(1, keepdim=True)
    return logits


def plainly(model, x):
    return model(x)


KINDS = {
    "plain": (lambda: Calling(plainly), plainly),
    "a hook's closure": (Tapped, plainly),
    "a dictionary": (
        lambda: Calling(lambda m, batch: m(batch["image"])),
        lambda m, x: m({"id": torch.arange(len(x)), "image": x}),
    ),
    "a named tuple": (
        lambda: Calling(lambda m, pair: m(pair.image * pair.scale)),
        lambda m, x: m(Pair(2.0, x / 2)),
    ),
    "a list of images": (
        lambda: Calling(lambda m, xs: m(torch.stack(xs))),
        lambda m, x: m(list(x)),
    ),
    "a list of pathways": (
        lambda: Calling(lambda m, xs: m(xs[0] + xs[1])),
        lambda m, x: m([x, torch.zeros_like(x)]),
    ),
    "a list with an entry for each sample": (
        lambda: Calling(lambda m, x, names: m(x)[: len(names)]),
        lambda m, x: m(x, [f"{n}.png" for n in range(len(x))]),
    ),
    "a tensor subclass": (
        lambda: Calling(plainly),
        lambda m, x: m(x.as_subclass(Image)).as_subclass(torch.Tensor),
    ),
    "time first": (
        lambda: Calling(lambda m, x: m(x).expand(4, -1, -1)),
        lambda m, x: m(x).mean(0),
    ),
    "as many prompts as images": (
        lambda: Calling(lambda m, x, prompts: m(x) @ prompts.T),
        lambda m, x: m(x, torch.eye(10)),
    ),
}
WITHOUT_GRADIENT = {
    "reentrant": lambda m, x: m[3:](checkpoint(m[:3], x, use_reentrant=True)),
    "in.?place": in_place,
    "detach": lambda m, x: m(x).detach(),
}


def answers(model, call, x=DARK):
    return torch.cat([call(model, batch) for batch in x.split(10)])


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_from_a_shift_and_exports_what_it_learned(kind):
    build, call = KINDS[kind]
    model = build()
    own = call(model, DARK[:10])  # users try their model first
    before, adapter = weights(model), tipi.adapt(model)
    fresh, ours = weights(adapter), answers(adapter, call)

    torch.testing.assert_close(ours[:10], own)
    assert recovered(trained(0), DARK, accuracy(ours)) > 0.6
    assert (adapter.status().mode, adapter.status().skipped) == ("learning", {})
    assert any("running" in name for name in changed(adapter, fresh))
    assert adapter.export().input_filter.any()
    assert not changed(model, before)
    torch.testing.assert_close(call(adapter.export(), DARK[:10]), call(adapter.predict, DARK[:10]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_clean_stream_gets_the_models_own_answers(kind):
    build, call = KINDS[kind]
    model, x = build(), CLEAN[:200]
    torch.testing.assert_close(answers(tipi.adapt(model), call, x), answers(model, call, x))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("cause", WITHOUT_GRADIENT)
def test_without_a_gradient_the_statistics_are_corrected_and_it_says_so_once(cause):
    adapter = tipi.adapt(Calling(WITHOUT_GRADIENT[cause]))
    fresh = weights(adapter)
    with pytest.warns(match=f"only the statistics adapt.*{cause}") as warned:
        ours = answers(adapter, plainly)
    assert sum("statistics" in str(each.message) for each in warned) == 1
    assert recovered(trained(0), DARK, accuracy(ours)) > 0.5
    assert all("running" in name for name in changed(adapter, fresh))
    assert "no gradient can be taken" in adapter.status().reason


def through_a_file(adapter, folder):
    adapter.save(folder / "state", exact=True)
    twin = tipi.adapt(trained(0))
    twin.load(folder / "state")
    return twin


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        lambda adapter, _: adapter.fork(),
        lambda adapter, _: copy.deepcopy(adapter),
        lambda adapter, _: pickle.loads(pickle.dumps(adapter)),
    ],
    ids=["a file", "fork", "deepcopy", "pickle"],
)
def test_a_duplicate_goes_on_alike(duplicate, tmp_path):
    adapter = tipi.adapt(trained(0))
    adapter(DARK[:203])
    twin = duplicate(adapter, tmp_path)
    assert torch.equal(twin(DARK[203:400]), adapter(DARK[203:400]))
    assert twin.status() == adapter.status()
    twin.reset()
    assert torch.equal(twin(DARK[:100]), tipi.adapt(trained(0))(DARK[:100]))


def test_running_out_of_memory_is_raised_and_what_was_learned_stays():
    class Full:
        now = False

        def __deepcopy__(self, memo):
            return self

        def __call__(self, logits):
            if self.now and logits.requires_grad:
                torch.empty(2**60, dtype=torch.uint8)
            return logits

    full = Full()
    adapter = tipi.adapt(Wrapped(full, trained(0)))
    adapter(DARK[:200])
    twin, full.now = adapter.fork(), True
    with pytest.raises(RuntimeError, match="allocate memory"):
        adapter(DARK[200:300])
    full.now = False
    assert torch.equal(adapter(DARK[200:400]), twin(DARK[200:400]))


def test_a_fault_in_the_library_is_not_taken_for_the_models(monkeypatch):
    monkeypatch.setattr("tipi.core.optimizers.OptimizerState.adam", None)
    with pytest.raises(TypeError, match="not callable"):
        tipi.adapt(trained(0))(DARK[:200])
