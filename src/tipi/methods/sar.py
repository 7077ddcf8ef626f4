"""SAR (Niu et al., 2023): sharpness-aware entropy minimisation on confident samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tipi.core.network import Network
from tipi.core.optimizers import OptimizerState
from tipi.core.state import MovingAverage
from tipi.core.statistics import BATCH
from tipi.methods.method import Need, Presets, on_small_images
from tipi.methods.rates import ScaledRate
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


@dataclass(frozen=True, kw_only=True)
class Shallow(ScaledRate):
    """The frozen layers and the rates that SAR's authors chose, and DeYO's kept."""

    presets: ClassVar[Presets] = on_small_images(optimizer="adam")
    smallest_batch: ClassVar[int] = 2  # the authors double the rate of a lone sample

    parameters: str | Sequence[str] = "shallow-norm"

    @property
    def needs(self) -> set[Need]:
        return {"class logits"}


@dataclass(frozen=True)
class SarState:
    source: Tensor
    """The unadapted weights."""
    loss: MovingAverage


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Sar(Shallow):
    name: ClassVar[str] = "sar"

    entropy_margin: NonNegative = 0.4
    """As a share of ln C."""
    sharpness_radius: NonNegative = 0.05
    collapse_entropy: NonNegative = 0.2
    """Return to the source when the loss falls below this. For 1,000 classes, scaled by ln C."""

    def start(self, network: Network, source: Iterable[Step] | None) -> SarState:
        return SarState(network.state.weights(), MovingAverage())

    def learn(self, step: Step[SarState]) -> Prediction:
        prediction = self.observe(step)
        margin = self.entropy_margin * prediction.max_entropy()
        first = prediction.entropy()
        kept = step.keep(step.everything, first < margin, otherwise="uncertain")

        weights = step.network.state.weights()
        gradient = step.gradient(_mean(first[kept]))
        if kept.any():
            step.network.state.assign(
                weights + self.sharpness_radius * gradient / (gradient.norm() + 1e-12)
            )
            second = step.run(BATCH).entropy()
            kept = step.keep(kept, second < margin, otherwise="uncertain")
            loss = _mean(second[kept])
            gradient = step.gradient(loss)
            step.network.state.assign(weights)
            if kept.any():
                step.update(loss=step.state.loss.add(loss, 0.1))
        # As in the authors' program, momentum moves the weights even when nothing is kept.
        self.descend(step, gradient, self.rate_for(step))

        collapsed = self.collapse_entropy * prediction.max_entropy() / math.log(1000)
        if step.state.loss.count and step.state.loss.value < collapsed:
            step.network.state.assign(step.state.source)
            step.optimizer = OptimizerState()
        return prediction


def _mean(losses: Tensor) -> Tensor:
    """Of no losses, a zero that needs no backward pass."""
    return losses.mean() if len(losses) else losses.new_zeros(())
