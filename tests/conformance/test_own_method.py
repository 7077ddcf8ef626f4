"""A user's own method gets all that a built-in one does."""

import enum
from dataclasses import dataclass, field

import pytest
import torch
from zoo import assert_same_future, convnet, images, play

import tipi
from tipi.methods import Learner, input_data


@dataclass(frozen=True, kw_only=True)
class PseudoLabels(Learner):
    rate: float = 0.1
    warm_up: int = 0
    floor: float = -5.0

    def learn(self, step):
        prediction = self.observe(step)
        loss = -prediction.log_probabilities.amax(1).clamp_min(self.floor).mean()
        self.descend(step, step.gradient(loss), self.rate)
        return prediction


@dataclass(frozen=True, kw_only=True)
class Counting(PseudoLabels):
    def learn(self, step):
        step.memory["steps"] = step.memory.get("steps", torch.tensor(100)) + 1
        step.memory["mean"] = step.x.mean()
        step.memory["held batch"] = step.x
        return super().learn(step)


class Phase(enum.Enum):
    EARLY = enum.auto()
    LATE = enum.auto()


@dataclass(frozen=True)
class Schedule:
    phase: Phase = Phase.EARLY
    rate: float = 0.1


@dataclass(frozen=True)
class Progress:
    steps: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    mean: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    batch: torch.Tensor = input_data()

    def __call__(self):  # a state that can be called is moved like any other
        return self.mean


@dataclass(frozen=True, kw_only=True)
class Decaying(Learner):
    def start(self, network, source):
        return Progress()

    def learn(self, step):
        prediction, state = self.observe(step), step.state
        loss = prediction.entropy().mean() * (1 + state.mean.abs())
        self.descend(step, step.gradient(loss), state.schedule.rate)
        schedule = Schedule(Phase.LATE, state.schedule.rate / 3)
        step.update(steps=state.steps + 1, schedule=schedule, mean=step.x.mean(), batch=step.x)
        return prediction

    def report(self, state):
        return {"reason": f"{state.schedule.phase.name} after {state.steps}"}


def test_its_own_way_to_predict_is_not_left_out_of_an_export():
    class Mirrored(PseudoLabels):
        def predict(self, step):
            return self.observe(step, step.x.flip(-1))

    with pytest.raises(tipi.TipiError, match="define export"):
        tipi.adapt(convnet(), Mirrored).export(per_sample=True)


def test_a_setting_may_be_zero_or_below():
    adapter = tipi.adapt(convnet(), PseudoLabels(warm_up=-1, floor=-3), rate=0)
    assert (adapter.method.warm_up, adapter.method.floor, adapter.method.rate) == (-1, -3, 0)


def test_its_entries_are_apart_from_the_optimisers():
    counting, plain = (tipi.adapt(convnet(), k, optimizer="adam") for k in (Counting, PseudoLabels))
    assert torch.equal(play(counting), play(plain))
    assert counting.state_dict()["state.now/method/steps"] == 103


def test_two_methods_without_a_name_do_not_load_each_others_files(tmp_path):
    tipi.adapt(convnet(), Counting).save(tmp_path / "state")
    with pytest.raises(tipi.TipiError, match=r":Counting, not .*:PseudoLabels"):
        tipi.adapt(convnet(), PseudoLabels).load(tmp_path / "state")


@pytest.mark.parametrize("method", [Counting, Decaying])
def test_its_state_is_saved_forked_moved_and_reset(method, tmp_path):
    adapter, file = tipi.adapt(convnet(), method), tmp_path / "state"
    play(adapter, [images(seed=1), images()])
    adapter.save(file, exact=True)
    assert images().numpy().tobytes() in file.read_bytes()
    adapter.save(file)
    assert images().numpy().tobytes() not in file.read_bytes()

    loaded, filled = tipi.adapt(convnet(), method), tipi.adapt(convnet(), method)
    loaded.load(file)
    filled.load_state_dict(adapter.state_dict())
    for twin in (loaded, filled, adapter.fork().double().float()):
        assert twin.status() == adapter.status()
        assert_same_future(twin, adapter.fork())
    if method is Decaying:
        assert adapter.fork().double()._state.method().dtype == torch.float64
    assert adapter.status().reason == ("LATE after 2" if method is Decaying else None)
    adapter.reset()
    assert_same_future(adapter, tipi.adapt(convnet(), method))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("zoo:Wrapped", "not a method"), ("zoo:Absent", "Absent"), ("absent:Method", "cannot import")],
)
def test_a_wrong_reference_names_its_fault(name, cause):
    with pytest.raises(tipi.TipiError, match=cause):
        tipi.adapt(convnet(), name)
