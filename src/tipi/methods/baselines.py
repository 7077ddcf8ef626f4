"""No adaptation, batch statistics, and entropy minimisation."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from tipi.common.errors import TipiError
from tipi.methods.losses import entropy
from tipi.methods.method import Learner, Method, Need, Presets, on_small_images
from tipi.methods.step import Memory, Step
from tipi.network.outputs import Prediction
from tipi.network.statistics import RUNNING, TRACKED, Statistics


@dataclass(frozen=True, kw_only=True)
class Source(Method):
    """The model as it was trained."""

    name: ClassVar[str] = "source"


@dataclass(frozen=True, kw_only=True)
class Bn(Method):
    """Normalise with the batch's statistics (Schneider et al., 2020)."""

    name: ClassVar[str] = "bn"

    prior: float = 0.0
    """How many samples the source statistics count for."""

    @property
    def needs(self) -> set[Need]:
        return {"BatchNorm statistics"}

    @property
    def statistics(self) -> Statistics:
        return RUNNING if self.prior else TRACKED

    def export(self, model: nn.Module, memory: Memory) -> None:
        if self.prior:
            raise TipiError(
                "bn with a prior mixes in each input's own statistics and remembers nothing, so "
                "its result cannot be written as weights; deploy the adapter itself"
            )

    def predict(self, step: Step) -> Prediction:
        samples = len(step.x)
        return step.run(Statistics(samples / (samples + self.prior), self.statistics.momentum))


@dataclass(frozen=True, kw_only=True)
class Tent(Learner):
    """Minimise the entropy of the predictions (Wang et al., 2021)."""

    name: ClassVar[str] = "tent"
    presets: ClassVar[Presets] = on_small_images(optimizer="adam", rate=0.001)

    rate: float = 0.00025

    @property
    def needs(self) -> set[Need]:
        return {"probabilities"}

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        self.descend(step, step.gradient(entropy(prediction).mean()), self.rate)
        return prediction
