"""DeYO (Lee et al., 2024): learn from predictions that rest on the object's shape."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from tipi.methods.augmentations import shuffle_tiles
from tipi.methods.losses import entropy, most_entropy
from tipi.methods.method import Need
from tipi.methods.sar import Shallow
from tipi.methods.step import Step
from tipi.network.outputs import Prediction
from tipi.network.statistics import BATCH


@dataclass(frozen=True, kw_only=True)
class Deyo(Shallow):
    name: ClassVar[str] = "deyo"

    entropy_margin: float = 0.5
    """As a share of ln C."""
    drop_margin: float = 0.2
    """How far the top probability must fall when the image's tiles are shuffled."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "images"}

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        losses, most = entropy(prediction), most_entropy(prediction)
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
