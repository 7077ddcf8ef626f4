"""When the default method holds, falls back and learns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from tipi.errors import TipiError
from tipi.methods.losses import entropy
from tipi.methods.method import Method
from tipi.methods.step import Memory, Step
from tipi.methods.stream import holding, learning, survey
from tipi.methods.stream.change import changed
from tipi.methods.stream.holding import Samples
from tipi.methods.stream.survey import Verdict
from tipi.network.network import Network
from tipi.network.outputs import Prediction
from tipi.network.statistics import RUNNING
from tipi.network.trees import join_rows

_SETTLING = 4  # windows after a change, each of which is surveyed and moves the statistics
_SURVEY_EVERY = 8  # windows, from then on


@dataclass(frozen=True, kw_only=True)
class TipiStream(Method):
    """Answer each sample with what the windows before it taught, however the stream is cut."""

    name: ClassVar[str] = "tipi-stream"

    effort: float = 1 / 3
    """The share of a drifted stream's samples that gradients are taken on, from 0 to 1."""
    variety: float = 2 / 3
    """The share of the classes that the predictions must cover before anything is learned."""
    blend: float = 0.45
    """How far each layer's statistics move from the source's toward the stream's."""
    stride: float = 0.7
    """The size of a gradient step, in nats of the loss."""
    entropy_weight: float = 1.0
    invariance_weight: float = 0.3
    window: int = 16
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
        return {"source weights": network.weights(), "source moments": network.moments()}

    def report(self, memory: Memory) -> dict[str, Any]:
        mode, reason = survey.verdict(memory).value
        return {"drift": survey.drift(memory), "mode": mode, "reason": reason}

    def adapt(self, step: Step) -> Prediction:
        if "rehearsed" not in step.memory:
            # A model that cannot be differentiated must fail now, and not on the day of a shift.
            step.gradient(step.rows(slice(1)).run(RUNNING).scores.sum())
            step.memory["rehearsed"] = torch.tensor(True)
        answers, sizes = [], list[int]()
        while (start := sum(sizes)) < len(step.x):
            room = max(1, self.window - holding.waiting(step.memory, "window"))
            part = step.rows(slice(start, start + room))
            with torch.no_grad():
                answer = part.run(RUNNING)
            if window := self._gather(part, answer):
                step.updates += self._review(part, window)
            answers.append(answer.output)
            sizes.append(len(part.x))
        return Prediction(join_rows(answers, sizes), step.network.reader)

    def _gather(self, step: Step, answer: Prediction) -> Samples | None:
        """Hold the samples, and hand over the window once it is full."""
        samples = Samples.of(step.call, survey.class_mixes(answer).argmax(1), entropy(answer))
        window = samples[holding.sound(step)].after(holding.take(step.memory, "window"))
        if len(window) >= self.window:
            return window
        holding.put(step.memory, "window", window)
        return None

    def _review(self, step: Step, window: Samples) -> bool:
        """Act on a full window, and say whether the model has learned."""
        memory, seen = step.memory, replace(step, call=window.call(step.call))
        pool, before = holding.take(memory, "pool"), survey.verdict(memory)
        holding.note_range(memory, seen.x)
        abrupt = changed(memory, seen.x)
        age = -1 if abrupt else int(memory.get("age", -1)) + 1
        memory["age"] = torch.tensor(age)
        if age <= 0:  # the window that showed a change may hold samples from before it
            survey.forget(memory)
            learning.forget(memory)
        surveys = age < _SETTLING or age % _SURVEY_EVERY == 0
        verdict = survey.survey(seen, self.variety) if surveys else before
        renewed = abrupt or before not in (verdict, Verdict.NEW)
        if renewed:
            learning.forget(memory)
            step.network.assign(memory["source weights"])
            step.network.assign_moments(memory["source moments"])

        settled = age >= _SETTLING - 1 and not renewed
        if verdict is Verdict.VARIED and settled and self.effort and step.network.learning:
            pool = window.after(pool).best(self.window)
            turn = age - _SETTLING + 1
            if math.floor(turn * self.effort) > math.floor((turn - 1) * self.effort):
                self._learn(replace(step, call=pool.call(step.call)))
                return True
            holding.put(memory, "pool", pool)
        elif verdict in (Verdict.VARIED, Verdict.NARROW) and surveys:
            return learning.track(seen, self.blend if verdict is Verdict.VARIED else 0.0)
        return False

    def _learn(self, step: Step) -> None:
        weights = self.entropy_weight, self.invariance_weight
        gradient = learning.gradient(step, self.blend, *weights).nan_to_num(0, 0, 0)
        learning.descend(step, gradient, self.stride * survey.urgency(step.memory))
