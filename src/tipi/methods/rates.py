"""The learning rate of TENT, EATA, SAR and DeYO, as in the programs of SAR and DeYO."""

from dataclasses import dataclass
from typing import ClassVar

from tipi.methods.method import Learner
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step


@dataclass(frozen=True, kw_only=True)
class ScaledRate(Learner):
    smallest_batch: ClassVar[int] = 1
    """A smaller batch has the rate of one of this size."""

    rate: NonNegative | None = None
    """By default the authors' rule, which follows the architecture and the batch size."""

    def rate_for(self, step: Step) -> float:
        if self.rate is not None:
            return self.rate
        samples = max(len(step.x), self.smallest_batch)
        if step.network.is_transformer:
            return 0.001 * samples / 64
        return (0.001 if self.optimizer == "adam" else 0.00025) * min(1, samples / 32)
