"""When the default method holds, falls back and learns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from tipi.common.errors import TipiError
from tipi.core.network import Network
from tipi.core.statistics import RUNNING
from tipi.methods.method import Method
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count, NonNegative
from tipi.methods.step import Memory, Step
from tipi.methods.stream import accidents, classes, fallback, holding, learning, survey
from tipi.methods.stream.change import changed
from tipi.methods.stream.holding import Samples
from tipi.methods.stream.survey import Verdict
from tipi.tasks.outputs import Prediction

_SETTLING = 4  # windows after a change, each of which is surveyed and moves the statistics
_SURVEY_EVERY = 8  # windows, from then on


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class TipiStream(Method):
    """Answer each sample with what the windows before it taught, however the stream is cut."""

    name: ClassVar[str] = "tipi-stream"
    prefers_bfloat16: ClassVar[bool] = True
    survives_failures: ClassVar[bool] = True
    revision: ClassVar[int] = 3

    effort: NonNegative = 1 / 3
    """The share of a drifted stream's samples that gradients are taken on, from 0 to 1."""
    variety: NonNegative = 0.8
    """The share of the classes that the predictions must cover before anything is learned."""
    blend: NonNegative = 0.45
    """How far each layer's statistics move from the source's toward the stream's."""
    stride: NonNegative = 0.7
    """The size of a gradient step, in nats of the loss."""
    entropy_weight: NonNegative = 1.0
    crowding_weight: NonNegative = 1.0
    """Beside the entropy: of the penalty on classes that are common already."""
    invariance_weight: NonNegative = 0.3
    selectivity: NonNegative = 1.0
    """How much more a sure sample weighs in the loss. At 0, all weigh alike."""
    window: Count = 16
    """The stream is reviewed each time that this many samples have been gathered."""
    parameters: str | Sequence[str] = "norm"
    """"norm", "shallow-norm", "features" (all but the head), or glob patterns over names."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window < 4 or max(self.effort, self.variety, self.blend) > 1:
            raise TipiError(
                f"{self.name}'s window must be at least 4; effort, variety and blend at most 1"
            )

    @property
    def learns(self) -> str | Sequence[str]:
        return self.parameters

    def start(self, network: Network, source: Iterable[Step] | None) -> Memory:
        return {
            "source weights": network.state.weights(),
            "source moments": network.state.moments(),
        }

    def report(self, state: Memory) -> dict[str, Any]:
        mode, reason = survey.verdict(state).value
        if state.get("corrected"):
            reason += ", so only the statistics are corrected"
        return {"drift": survey.drift(state), "mode": mode, "reason": reason}

    def adapt(self, step: Step) -> Prediction:
        if not step.inputs.layout.separable:
            return self._answer(step)
        answers, sizes = [], list[int]()
        while (start := sum(sizes)) < len(step.x):
            part = step.rows(slice(start, start + self._room(step.memory)))
            answers.append(self._answer(part).output)
            sizes.append(len(part.x))
            step.updates, step.optimizer = part.updates, part.optimizer
        if (output := step.inputs.layout.join(answers, sizes)) is None:
            with torch.no_grad():
                return step.run(RUNNING)
        return step.inputs.signature.prediction(output)

    def _room(self, memory: Memory) -> int:
        return max(1, self.window - holding.waiting(memory, "window"))

    def _answer(self, step: Step) -> Prediction:
        """Answer in one pass, hold the samples, and review each window that they fill."""
        with torch.no_grad():
            answer = step.run(RUNNING)
            rest = Samples.of(step.inputs, answer)
        while len(rest):
            room = self._room(step.memory)
            samples, rest = rest[:room], rest[room:]
            samples = samples[accidents.sound(step, samples.inputs[0])]
            if not len(samples):
                continue
            arrived = len(samples) + holding.waiting(step.memory, "window")
            window = samples.after(holding.take(step.memory, "window"))
            step.skipped["unlike the next inputs"] += arrived - len(window)
            if len(window) < self.window:
                holding.put(step.memory, "window", window)
                continue
            step.updates += self._review(step, window)
        return answer

    def _review(self, step: Step, window: Samples) -> bool:
        """Act on a full window, and say whether the model has learned."""
        memory, seen = step.memory, replace(step, inputs=window.call(step.inputs))
        pool, before = holding.take(memory, "pool"), survey.verdict(memory)
        accidents.note_range(memory, seen.x)
        abrupt = changed(memory, seen.x)
        age = -1 if abrupt else int(memory.get("age", -1)) + 1
        memory["age"] = torch.tensor(age)
        if age <= 0:  # the window that showed a change may hold samples from before it
            survey.forget(memory)
            learning.forget(step)
        classes.note_answers(memory, window.labels)
        due = age < _SETTLING or age % _SURVEY_EVERY == 0
        surveys = due or survey.is_unsure(memory, self.variety)
        surveyed = survey.survey(seen, window.labels, self.variety) if surveys else None
        verdict = survey.verdict(memory)
        # Weights that were loaded without their memory stay, if the stream still needs them.
        resumed = (before, verdict) == (Verdict.NEW, Verdict.VARIED)
        renewed = abrupt or (verdict is not before and not resumed)
        if renewed:
            learning.forget(step)
            step.network.state.restore(step.origin)

        learns = step.differentiable and step.network.state.learning
        settled = age >= _SETTLING - 1 and not renewed
        if verdict is Verdict.VARIED and settled and self.effort and learns:
            pool = window.after(pool).best(self.window)
            turn = age - _SETTLING + 1
            if math.floor(turn * self.effort) > math.floor((turn - 1) * self.effort):
                self._learn(step, pool)
                return True
            holding.put(memory, "pool", pool)
        elif surveyed and step.network.state.has_statistics:
            if verdict is Verdict.VARIED:
                learning.track(seen, self.blend * survey.urgency(memory))
                return True
            if verdict is Verdict.NARROW:
                return fallback.correct(seen, surveyed, self.blend, self.variety)
        return False

    def _learn(self, step: Step, pool: Samples) -> None:
        loss = learning.Loss(
            self.entropy_weight, self.crowding_weight, self.invariance_weight, self.selectivity
        )
        urgency = survey.urgency(step.memory)
        pooled = replace(step, inputs=pool.call(step.inputs))
        gradient = learning.gradient(pooled, self.blend * urgency, loss).nan_to_num(0, 0, 0)
        learning.descend(step, gradient, self.stride * urgency)
