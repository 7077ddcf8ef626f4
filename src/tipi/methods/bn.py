"""Test-time batch normalisation."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from tipi.common.errors import TipiError
from tipi.core.statistics import RUNNING, TRACKED, Statistics
from tipi.methods.method import Method, Need
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Memory, Step
from tipi.tasks.outputs import Prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Bn(Method):
    """Normalise with the batch's statistics (Schneider et al., 2020)."""

    name: ClassVar[str] = "bn"

    prior: NonNegative = 0.0
    """How many samples the source statistics count for."""

    @property
    def needs(self) -> set[Need]:
        return {"BatchNorm statistics"}

    @property
    def statistics(self) -> Statistics:
        return RUNNING if self.prior else TRACKED

    def export(self, model: nn.Module, state: Memory) -> None:
        if self.prior:
            raise TipiError(
                "bn with a prior mixes in each input's own statistics and remembers nothing, so "
                "its result cannot be written as weights; deploy the adapter itself"
            )

    def predict(self, step: Step) -> Prediction:
        samples = len(step.x)
        return step.run(Statistics(samples / (samples + self.prior), self.statistics.momentum))
