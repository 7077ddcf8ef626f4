"""The adapter's copy of a model answers as the model does, and never reaches it."""

from functools import partial

import pytest
import torch
from torch import nn
from zoo import ALL, SOME, Wrapped, changed, convnet, eager, images, play, weights

import tipi

every_method = pytest.mark.parametrize("method", ALL)


class Tapped(nn.Module):
    """A hook hands the features to the head."""

    def __init__(self, hook):
        super().__init__()
        self.body, self.head, self.taps = convnet()[:-1], convnet()[-1], {}
        self.body.register_forward_hook(hook(self))

    def forward(self, x):
        self.body(x)
        return self.head(self.taps["features"])

    def tap(self, layer, args, output):
        self.taps["features"] = output


def over_the_dictionary(model):
    taps = model.taps
    return lambda layer, args, output: taps.update(features=output)


HOOKS = {
    "closure over a dictionary": over_the_dictionary,
    "closure over the model": lambda model: lambda *call: model.tap(*call),
    "default argument": lambda model: lambda a, b, out, taps=model.taps: taps.update(features=out),
    "partial": lambda model: partial(Tapped.tap, model),
    "method": lambda model: model.tap,
}


@pytest.mark.parametrize("method", SOME)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_writes_into_the_copy(method, hook):
    model = Tapped(HOOKS[hook])
    model(images(seed=9))  # users try their model first
    adapter = eager(model, method)
    adapter.predict(images())  # which runs the model itself once, to compare
    left = model.taps["features"].clone()
    torch.testing.assert_close(play(adapter), play(eager(convnet(), method)))
    torch.testing.assert_close(adapter.fork().predict(images()), adapter.predict(images()))
    assert torch.equal(model.taps["features"], left)


def test_a_hook_that_copying_cannot_follow_is_named():
    def hook(model):
        models = {"own": model}

        def out_of_reach(*call):
            models["own"].tap(*call)

        return out_of_reach

    model = Tapped(hook)
    model(images())
    with pytest.raises(tipi.TipiError, match=r"does not answer as the model.*out_of_reach"):
        tipi.adapt(model)(images())


@every_method
def test_a_replaced_forward_runs_the_copys_layers(method):
    model = Wrapped(None)
    model.forward = lambda x: model.model(x)
    before = weights(model)
    torch.testing.assert_close(play(eager(model, method)), play(eager(convnet(), method)))
    assert not changed(model, before)


@every_method
def test_a_cached_tensor_with_a_graph(method):
    class Caching(Wrapped):
        def forward(self, x):
            return self.model(x) + self.cache["bias"]

    model = Caching(None)
    model.cache = {"bias": model.model[-1].bias * 0}
    adapter = eager(model, method)
    torch.testing.assert_close(play(adapter), play(eager(convnet(), method)))
    assert play(adapter.fork()).isfinite().all()


def test_an_exported_program_is_refused_with_a_remedy_that_works():
    model = convnet()
    program = torch.export.export(model, (images(),))
    for exported in (program, program.module()):
        with pytest.raises(tipi.TipiError, match=r"torch\.export program.*adapter\.export\(\)"):
            tipi.adapt(exported)
    adapter = eager(model, "tipi-stream")
    play(adapter)
    program = torch.export.export(adapter.export(), (images(),))
    torch.testing.assert_close(program.module()(images()), adapter.predict(images()))
