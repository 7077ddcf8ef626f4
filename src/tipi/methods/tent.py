"""TENT: entropy minimisation."""

from dataclasses import dataclass
from typing import ClassVar

from tipi.methods.method import Need, Presets, in_the_paper, on_small_images
from tipi.methods.rates import ScaledRate
from tipi.methods.registry import METHODS
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Tent(ScaledRate):
    """Minimise the entropy of the predictions (Wang et al., 2021)."""

    name: ClassVar[str] = "tent"
    presets: ClassVar[Presets] = in_the_paper(
        on_small_images(optimizer="adam", rate=0.001), rate=0.00025
    )

    @property
    def needs(self) -> set[Need]:
        return {"probabilities"}

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        self.descend(step, step.gradient(prediction.entropy().mean()), self.rate_for(step))
        return prediction
