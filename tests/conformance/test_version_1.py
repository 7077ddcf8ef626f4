"""States that the first release saved, and the answers that it gave.

Never write these files again: they stand for those that users have. For each case, that release
answered `BEFORE`, saved, and answered `AFTER`. It also answered `AFTER` from the plain file.
"""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tipi
from tipi.methods import Learner

FILES = Path(__file__).with_name("version-1")


def waves(*shape, start=0):
    """Values that are exact in float32, and owe nothing to a random generator or a CPU."""
    index = torch.arange(start, start + torch.Size(shape).numel())
    return ((index * index * 37 + index * 11) % 1021 / 512 - 1).view(shape).double()


def small_convnet():
    layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(24, 4)]
    model = nn.Sequential(*layers).double()
    for start, parameter in enumerate((*model[0].parameters(), *model[4].parameters())):
        parameter.data = waves(*parameter.shape, start=100 * start) / 2
    return model.eval()


@dataclass(frozen=True, kw_only=True)
class Unnamed(Learner):
    """A method of one's own, as the first release's manual has it written."""

    def learn(self, step):
        prediction = self.observe(step)
        step.memory["rate"] = step.memory.get("rate", step.x.new_tensor(0.1)) / 2
        step.memory["held batch"] = step.x
        loss = -prediction.log_probabilities.amax(1).mean()
        self.descend(step, step.gradient(loss), float(step.memory["rate"]))
        return prediction


MARGINS = {"entropy_margin": 0.9, "cosine_margin": 0.9}
CASES = {
    "source": ("source", {}),
    "bn": ("bn", {}),
    "bn-prior": ("bn", {"prior": 16}),
    "t3a": ("t3a", {"supports": 3}),
    "tent": ("tent", {"rate": 0.05}),
    "tent-adam": ("tent", {"preset": "cifar10"}),
    "tipi": ("tipi", {"rate_per_sample": 0.005}),
    "tipi-cifar": ("tipi", {"preset": "cifar10"}),
    "tipi-eata": ("tipi-eata", {"rate_per_sample": 0.005, **MARGINS}),
    "eata": ("eata", {"rate": 0.05, **MARGINS}),
    "eata-fisher": ("eata", {"rate": 0.001, "source_data": [waves(8, 3, 4, 4)], **MARGINS}),
    "sar": ("sar", {"rate": 0.05, "entropy_margin": 0.9, "collapse_entropy": 0.01}),
    "deyo": ("deyo", {"rate": 0.05, "entropy_margin": 0.9, "drop_margin": 0}),
    "roid": ("roid", {"rate": 0.05, "window": 4}),
    "unnamed": (Unnamed(), {"optimizer": "adam"}),
}
STREAM = 1.5 * waves(78, 3, 4, 4, start=7) + 0.5
BEFORE, AFTER = STREAM[:50].split([16, 16, 16, 1, 1]), STREAM[50:].split([1, 1, 1, 1, 16, 8])


def adapter_for(case):
    method, options = CASES[case]
    return tipi.adapt(small_convnet(), method, **options)


def answers(adapter, batches):
    return torch.cat([adapter(x) for x in batches])


def recorded(case, part):
    return load_file(FILES / "answers.safetensors")[f"{case}/{part}"]


@pytest.mark.parametrize("case", CASES)
def test_the_answers_are_those_of_the_first_release(case):
    adapter = adapter_for(case)
    torch.testing.assert_close(answers(adapter, BEFORE), recorded(case, "before"))
    torch.testing.assert_close(answers(adapter, AFTER), recorded(case, "exact"))


@pytest.mark.parametrize("kind", ["exact", "plain"])
@pytest.mark.parametrize("case", CASES)
def test_a_state_opens_whole_and_goes_on_as_it_did_then(case, kind, tmp_path):
    adapter, file = adapter_for(case), FILES / f"{case}.{kind}.safetensors"
    adapter.load(file)
    status = tipi.Adapter.header(file)["status"]
    for count in ("samples", "batches", "updates", "skipped"):
        assert getattr(adapter.status(), count) == status[count]
    adapter.save(tmp_path / "upgraded", exact=True)
    upgraded = adapter_for(case)
    upgraded.load(tmp_path / "upgraded")
    for each in (adapter, upgraded):
        torch.testing.assert_close(answers(each, AFTER), recorded(case, kind))


@pytest.mark.parametrize("kind", ["exact", "plain"])
def test_a_state_of_the_first_default_method_answers_as_it_did(kind, tmp_path):
    adapter, file = tipi.adapt(small_convnet()), FILES / f"tipi-stream.{kind}.safetensors"
    adapter.load(file)
    assert adapter.status().updates == tipi.Adapter.header(file)["status"]["updates"] > 0
    adapter.save(tmp_path / "upgraded")
    upgraded = tipi.adapt(small_convnet())
    upgraded.load(tmp_path / "upgraded")
    x, then = torch.cat(AFTER[:2]), recorded("tipi-stream", kind)[:2]  # before its next update
    assert not torch.allclose(small_convnet()(x), then)
    for each in (adapter, upgraded, adapter.export()):
        torch.testing.assert_close(each(x), then)


def fixed_model():
    """Its weights are exact in float32, and owe nothing to a random generator."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))
    for parameter in (*model[0].parameters(), *model[3].parameters()):
        parameter.data = ((torch.arange(parameter.numel()) * 5 % 7 - 3) / 4).view_as(parameter)
    return model.eval()


def test_a_float32_state_opens():
    adapter = tipi.adapt(fixed_model(), "tent")
    adapter.load(FILES / "tent.float32.safetensors")
    assert (adapter.status().samples, adapter.status().updates) == (24, 3)
    norm = adapter.export(per_sample=True)[1]
    assert norm.weight.tolist() == pytest.approx([1.039, 0.9992, 0.9811, 1.0691], abs=1e-4)
    assert norm.running_mean.tolist() == pytest.approx(
        [-0.2619, 0.2794, -0.1686, -0.1015], abs=1e-4
    )
    assert adapter(torch.eye(3)).isfinite().all()
