"""Models that cannot take a gradient, and steps that learn nothing."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint
from zoo import LEARNERS, Wrapped, changed, convnet, eager, images, play, stream, weights

import tipi

every_learner = pytest.mark.parametrize("method", LEARNERS)
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Checkpointed(Wrapped):
    def forward(self, x):
        return self.model[3:](checkpoint(self.model[:3], x, use_reentrant=self.change))


def normalised_in_place(z):
    z /= z.norm(dim=1, keepdim=True)
    return z


def group_norm(channels):
    return nn.GroupNorm(2, channels)


BLOCKED = {
    "reentrant": lambda model: Checkpointed(True, model),
    "inplace": lambda model: Wrapped(normalised_in_place, model),
    "detach": lambda model: Wrapped(torch.detach, model),
}


@every_learner
@pytest.mark.parametrize("cause", BLOCKED)
def test_the_statistics_still_adapt_and_the_status_says_why_nothing_else_does(method, cause):
    adapter = eager(BLOCKED[cause](convnet()), method)
    fresh = weights(adapter)
    with pytest.warns(match=f"only the statistics adapt.*{cause}") as warned:
        assert play(adapter, [*stream(), images(1), images(2)]).isfinite().all()
    assert sum("statistics" in str(each.message) for each in warned) == 1
    assert "model.1.running_mean" in changed(adapter, fresh)
    assert not any(name.endswith(("weight", "bias")) for name in changed(adapter, fresh))
    assert cause in adapter.status().reason


@every_learner
@pytest.mark.parametrize("cause", BLOCKED)
def test_without_statistics_either_the_first_call_is_refused(method, cause):
    adapter = eager(BLOCKED[cause](convnet(group_norm)), method)
    with pytest.raises(tipi.TipiError, match=f"nothing to adapt.*{cause}"):
        adapter(images())
    assert adapter.status().updates == 0


@every_learner
def test_a_checkpoint_that_is_not_reentrant_changes_nothing(method):
    expected = play(eager(convnet(), method))
    torch.testing.assert_close(play(eager(Checkpointed(False), method)), expected)


def dynamically_quantised():
    return quantization.quantize_dynamic(convnet(group_norm), {nn.Linear})


def statically_quantised():
    model = quantization.fuse_modules(convnet(), [["0", "1", "2"], ["3", "4", "5"]])
    model = quantization.QuantWrapper(model).eval()
    model.qconfig = quantization.get_default_qconfig()
    quantization.prepare(model, inplace=True)(images())
    return quantization.convert(model)


@pytest.mark.filterwarnings("ignore")  # torch's, about its own quantisation
@every_learner
@pytest.mark.parametrize("build", [dynamically_quantised, statically_quantised])
@pytest.mark.parametrize("parameters", ["norm", "features"])
def test_a_quantised_model_is_refused_for_that_cause(method, build, parameters):
    with pytest.raises(tipi.TipiError, match=r"quantised; adapt the float model"):
        eager(build(), method, parameters=parameters)(images())


@every_learner
def test_a_step_that_changed_nothing_is_not_counted(method):
    adapter = eager(Wrapped(lambda z: z * 0 + torch.arange(5), convnet(group_norm)), method)
    fresh = weights(adapter)
    play(adapter)
    assert not changed(adapter, fresh)
    assert adapter.status().updates == 0


@every_learner
def test_the_callers_autocast_leaves_no_stale_weights(method):
    inside, outside = (eager(convnet(), method, bfloat16=True, parameters="features") for _ in "ab")
    with torch.autocast("cpu"):
        answers = play(inside)
    assert torch.equal(answers, play(outside))
