"""When the default method looks at its stream, and what it answers meanwhile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tipi.core.network import Network
from tipi.core.statistics import RUNNING
from tipi.methods import input_filter
from tipi.methods.registry import METHODS
from tipi.methods.step import Step
from tipi.methods.stream import drift
from tipi.methods.stream.buffer import Buffer
from tipi.methods.stream.correction import Correction, Update, with_filter
from tipi.methods.stream.drift import DriftEstimate
from tipi.methods.stream.moments import NormLayers
from tipi.methods.stream.probe import probe
from tipi.methods.stream.settings import StreamOptions
from tipi.methods.stream.summary import SourceSummary
from tipi.tasks.outputs import Prediction

_WRONGLY_SCALED = 10  # a drift that no fault of a camera reaches


@dataclass(frozen=True, kw_only=True)
class StreamState:
    summary: SourceSummary
    buffer: Buffer = field(default_factory=Buffer)
    estimate: DriftEstimate = field(default_factory=DriftEstimate)
    correction: Correction = field(default_factory=Correction)
    drift: float = -1.0
    """Negative while it is unknown."""
    strength: float = 0.0
    """How much of the correction is applied."""
    age: int = 0
    """Samples since the last abrupt change, or since the correction began."""
    credit: float = 0.0
    """Every window adds its share of an update. One is made when this reaches 1."""
    image_statistics: Tensor = field(default_factory=lambda: torch.zeros(()))
    """Of the last window that was looked at."""


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class TipiStream(StreamOptions):
    """Answer each sample with what the windows before it taught, however the stream is cut."""

    name: ClassVar[str] = "tipi-stream"
    takes_source_data: ClassVar[bool] = True
    prefers_bfloat16: ClassVar[bool] = True
    survives_failures: ClassVar[bool] = True
    filters_input: ClassVar[bool] = True
    revision: ClassVar[int] = 4

    @property
    def learns(self) -> str | Sequence[str]:
        return self.parameters

    def start(self, network: Network, source: Iterable[Step] | None) -> StreamState:
        if source is None:
            return StreamState(summary=SourceSummary.carried_by(network))
        return StreamState(summary=SourceSummary.of(network, source))

    def input_filter(self, state: StreamState) -> Tensor | None:
        numbers = state.strength * state.correction.filter
        return numbers if numbers.numel() else None

    def predict(self, step: Step[StreamState]) -> Prediction:
        return with_filter(step, step.state.strength * step.state.correction.filter).run(RUNNING)

    def export(self, model: nn.Module, state: StreamState) -> None:
        """The adapter attaches the filter."""

    def report(self, state: StreamState) -> dict[str, Any]:
        if not state.estimate.samples:
            reason = "too few samples so far"
        elif not state.strength:
            reason = "the drift is no more than clean samples of these classes could have"
        else:
            numbers = self.input_filter(state)
            effects = [] if numbers is None else input_filter.describe(numbers)
            tensors = "BatchNorm statistics" if state.correction.moments.count else "weights"
            reason = ", ".join([*effects, f"adjusting the {tensors}"])
        if state.drift > _WRONGLY_SCALED:
            reason += "; the inputs are far out of the model's range, so check their scaling"
        return {
            "drift": state.drift if state.drift >= 0 else None,
            "mode": "learning" if state.strength else "holding",
            "reason": reason,
        }

    def adapt(self, step: Step[StreamState]) -> Prediction:
        if not step.inputs.layout.separable:
            return self._answer(step)
        answers, sizes = [], list[int]()
        while (start := sum(sizes)) < len(step.x):
            room = max(1, self.window - step.state.buffer.count)
            part = step.rows(slice(start, start + room))
            answers.append(self._answer(part).output)
            sizes.append(len(part.x))
            step.updates, step.state = part.updates, part.state
        if (output := step.inputs.layout.join(answers, sizes)) is None:
            with torch.no_grad():
                return self.predict(step)
        return step.inputs.signature.prediction(output)

    def _answer(self, step: Step[StreamState]) -> Prediction:
        """Answer in one pass, buffer the samples, and look at each window that is due."""
        with torch.no_grad():
            answer = self.predict(step)
        answer.max_entropy()  # so that an output that cannot be read is refused at the first call
        for index in range(len(step.x)):
            buffer = step.state.buffer.add(step.inputs, index, step.skipped)
            if buffer.count >= self.window and buffer.rows:
                window, buffer = buffer.take(step.inputs, step.skipped)
                if self._is_due(step, window.x):
                    self._update(step, replace(step, inputs=window))
            step.update(buffer=buffer)
        return answer

    def _is_due(self, step: Step[StreamState], x: Tensor) -> bool:
        """Every window after a change, then fewer and fewer; and any that looks different."""
        state, statistics = step.state, drift.image_statistics(x)
        age = state.age + len(x)
        credit = state.credit + min(1, max(self.effort, self.horizon / age))
        step.update(age=age, credit=credit % 1)
        if credit < 1 and not drift.differs(statistics, state.image_statistics):
            return False
        step.update(image_statistics=statistics.mean(0))
        return True

    def _update(self, step: Step[StreamState], window: Step) -> None:
        state, model, samples = step.state, step.network.state, len(window.x)
        layers = NormLayers(step.network, step.origin)
        moments, mix = probe(window, self, layers, state.summary)
        if not (moments.isfinite().all() and mix.isfinite().all()):
            step.skipped["non-finite update"] += samples
            return
        estimate = state.estimate.add(self, layers, moments, mix, samples)
        distance, strength = -1.0, 1.0  # with nothing to compare with, any stream may have drifted
        if model.has_statistics or state.summary.moments.numel():
            target = state.summary.target(layers, estimate.mix.value)
            distance, strength = estimate.judge(self, layers, target)

        correction, changed = state.correction, estimate.samples == samples
        if changed or bool(strength) != bool(state.strength):
            model.restore(step.origin)
            correction = Correction()
            if changed or strength:
                step.update(age=samples)
        if strength:
            weights = model.weights()
            correction = Update(
                options=self,
                layers=layers,
                summary=state.summary,
                drift=distance,
                concentration=estimate.concentration(self),
                strength=strength,
                correction=correction,
            ).learn(window, mix)
            moved = model.has_statistics or not model.weights().equal(weights)
            step.updates += moved or bool(correction.filter.any())
        step.update(estimate=estimate, correction=correction, drift=distance, strength=strength)
