"""EATA (Niu et al., 2022): learn only from confident, novel samples, and stay near the source."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.core.network import Network
from tipi.core.state import MovingAverage
from tipi.methods.method import SMALL_IMAGES, Learner, Need, Presets
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.methods.tent import Tent
from tipi.methods.tipi import Tipi
from tipi.tasks.outputs import Prediction


@dataclass(frozen=True)
class EataState:
    source: Tensor
    """The unadapted weights."""
    fisher: Tensor
    """How much each of them matters on the source data. Without any, all are zero."""
    recent: MovingAverage
    """The mean prediction of the samples that were kept."""


@dataclass(frozen=True, kw_only=True)
class Selective(Learner):
    """EATA's sample weights and Fisher term, for any loss."""

    takes_source_data: ClassVar[bool] = True

    entropy_margin: NonNegative = 0.4
    """As a share of ln C."""
    cosine_margin: NonNegative | None = None
    """By default 0.4 for up to 30 classes, 0.1 for up to 300, and 0.05 beyond."""
    fisher_weight: NonNegative = 2000.0
    """Used only with `source_data`. Without it the method is ETA."""

    @property
    def needs(self) -> set[Need]:
        return super().needs | {"class logits"}

    def start(self, network: Network, source: Iterable[Step] | None) -> EataState:
        weights = network.state.weights()
        fisher, batches = torch.zeros_like(weights), 0
        for step in source or ():
            log_p = self.observe(step).log_probabilities
            fisher += step.gradient(functional.nll_loss(log_p, log_p.argmax(1))).square()
            batches += 1
        if source is not None and not batches:
            raise TipiError("source_data is empty; give about 2,000 clean inputs, or leave it out")
        return EataState(weights, fisher / max(batches, 1), MovingAverage())

    def weigh(self, step: Step[EataState], clean: Prediction) -> Tensor:
        p, uncertainty = clean.probabilities.detach(), clean.entropy().detach()
        margin, recent = self.entropy_margin * clean.max_entropy(), step.state.recent
        kept = step.keep(step.everything, uncertainty < margin, otherwise="uncertain")
        if recent.count:
            similarity = functional.cosine_similarity(p, recent.value[None])
            kept = step.keep(kept, similarity < self._cosine_margin(p.shape[1]), "redundant")
        if kept.any():
            step.update(recent=recent.add(p[kept].mean(0), 0.1))
        return kept * (margin - uncertainty).exp() / kept.sum().clamp_min(1)

    def anchor(self, step: Step[EataState]) -> Tensor | float:
        moved = step.network.state.weights() - step.state.source
        return 2 * self.fisher_weight * step.state.fisher * moved

    def _cosine_margin(self, classes: int) -> float:
        if self.cosine_margin is not None:
            return self.cosine_margin
        return 0.4 if classes <= 30 else 0.1 if classes <= 300 else 0.05


def _with_small_fisher(presets: Presets) -> Presets:
    return {**presets, **{name: {**presets[name], "fisher_weight": 1.0} for name in SMALL_IMAGES}}


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Eata(Selective, Tent):
    name: ClassVar[str] = "eata"
    presets: ClassVar[Presets] = _with_small_fisher(Tent.presets)

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        weights = self.weigh(step, prediction)
        if weights.any():
            gradient = step.gradient(weights @ prediction.entropy()) + self.anchor(step)
            self.descend(step, gradient, self.rate_for(step))
        return prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class TipiEata(Selective, Tipi):
    """EATA's selection on TIPI's loss."""

    name: ClassVar[str] = "tipi-eata"
    presets: ClassVar[Presets] = _with_small_fisher(Tipi.presets)
