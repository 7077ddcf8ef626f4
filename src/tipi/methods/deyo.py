"""DeYO (Lee et al., 2024): learn from predictions that rest on the object's shape."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from tipi.core.statistics import BATCH
from tipi.methods.augmentations import shuffle_tiles
from tipi.methods.method import Need, Presets, in_the_paper
from tipi.methods.registry import METHODS
from tipi.methods.sar import Shallow
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Deyo(Shallow):
    name: ClassVar[str] = "deyo"
    presets: ClassVar[Presets] = in_the_paper(Shallow.presets, drop_margin=0.2)

    entropy_margin: NonNegative = 0.5
    """As a share of ln C."""
    drop_margin: NonNegative | None = None
    """How far the top probability must fall when the image's tiles are shuffled.

    By default 0.3 for a model with BatchNorm, and 0.2 for any other.
    """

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
        kept = step.keep(kept, drop > self._drop_margin(step), otherwise="not shape-based")
        if kept.any():
            self.descend(step, step.gradient((weights * losses)[kept].mean()), self.rate_for(step))
        return prediction

    def _drop_margin(self, step: Step) -> float:
        if self.drop_margin is not None:
            return self.drop_margin
        return 0.3 if step.network.state.has_statistics else 0.2
