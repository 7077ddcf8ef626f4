"""DeYO (Lee et al., 2024): learn from predictions that rest on the object's shape."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from tipi.core.statistics import BATCH
from tipi.methods.augmentations import shuffle_tiles
from tipi.methods.method import Need
from tipi.methods.registry import METHODS
from tipi.methods.sar import Shallow
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Deyo(Shallow):
    name: ClassVar[str] = "deyo"

    entropy_margin: NonNegative = 0.5
    """As a share of ln C."""
    drop_margin: NonNegative = 0.2
    """How far the top probability must fall when the image's tiles are shuffled."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "images"}

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        losses, most = prediction.entropy(), prediction.max_entropy()
        kept = step.keep(
            step.everything, losses < self.entropy_margin * most, otherwise="uncertain"
        )
        if not kept.any():
            return prediction

        with torch.no_grad():
            shuffled = step.run(BATCH, shuffle_tiles(step.x[kept], step.generator), rows=kept)
            top, label = prediction.probabilities[kept].max(1, keepdim=True)
            drop = torch.zeros_like(losses)
            drop[kept] = (top - shuffled.probabilities.gather(1, label))[:, 0]
            weights = (0.4 * most - losses).exp() + drop.exp()
        kept = step.keep(kept, drop > self.drop_margin, otherwise="not shape-based")
        if kept.any():
            self.descend(step, step.gradient((weights * losses)[kept].mean()), self.rate_for(step))
        return prediction
