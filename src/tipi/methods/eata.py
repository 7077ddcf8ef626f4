"""EATA (Niu et al., 2022): learn only from confident, novel samples, and stay near the source."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.methods.baselines import Tent
from tipi.methods.losses import entropy, most_entropy
from tipi.methods.method import Learner, Need, Presets
from tipi.methods.step import Memory, Step
from tipi.methods.tipi import Tipi
from tipi.network.network import Network
from tipi.network.outputs import Prediction


@dataclass(frozen=True, kw_only=True)
class Selective(Learner):
    """EATA's sample weights and Fisher term, for any loss."""

    takes_source_data: ClassVar[bool] = True

    entropy_margin: float = 0.4
    """As a share of ln C."""
    cosine_margin: float | None = None
    """By default 0.4 for up to 30 classes, 0.1 for up to 300, and 0.05 beyond."""
    fisher_weight: float = 2000.0
    """Used only with `source_data`. Without it the method is ETA."""

    @property
    def needs(self) -> set[Need]:
        return super().needs | {"class logits"}

    def start(self, network: Network, source: Iterable[Step] | None) -> Memory:
        if source is None:
            return {}
        fisher, batches = torch.zeros_like(network.weights()), 0
        for step in source:
            log_p = self.observe(step).log_probabilities
            fisher += step.gradient(functional.nll_loss(log_p, log_p.argmax(1))).square()
            batches += 1
        if not batches:
            raise TipiError("source_data is empty; give about 2,000 clean inputs, or leave it out")
        return {"fisher": fisher / batches, "source": network.weights()}

    def weigh(self, step: Step, clean: Prediction) -> Tensor:
        p, uncertainty = clean.probabilities.detach(), entropy(clean).detach()
        margin = self.entropy_margin * most_entropy(clean)
        kept = step.keep(step.everything, uncertainty < margin, otherwise="uncertain")
        if (recent := step.memory.get("recent")) is not None:
            novel = functional.cosine_similarity(p, recent[None]) < self._cosine_margin(p.shape[1])
            kept = step.keep(kept, novel, otherwise="redundant")
        if kept.any():
            mean = p[kept].mean(0)
            step.memory["recent"] = mean if recent is None else recent.lerp(mean, 0.1)
        return kept * (margin - uncertainty).exp() / kept.sum().clamp_min(1)

    def anchor(self, step: Step) -> Tensor | float:
        if "fisher" not in step.memory:
            return 0.0
        moved = step.network.weights() - step.memory["source"]
        return 2 * self.fisher_weight * step.memory["fisher"] * moved

    def _cosine_margin(self, classes: int) -> float:
        if self.cosine_margin is not None:
            return self.cosine_margin
        return 0.4 if classes <= 30 else 0.1 if classes <= 300 else 0.05


def _with_small_fisher(presets: Presets) -> Presets:
    return {name: {**settings, "fisher_weight": 1.0} for name, settings in presets.items()}


@dataclass(frozen=True, kw_only=True)
class Eata(Selective, Tent):
    name: ClassVar[str] = "eata"
    presets: ClassVar[Presets] = _with_small_fisher(Tent.presets)

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        weights = self.weigh(step, prediction)
        if weights.any():
            gradient = step.gradient(weights @ entropy(prediction)) + self.anchor(step)
            self.descend(step, gradient, self.rate)
        return prediction


@dataclass(frozen=True, kw_only=True)
class TipiEata(Selective, Tipi):
    """EATA's selection on TIPI's loss."""

    name: ClassVar[str] = "tipi-eata"
    presets: ClassVar[Presets] = _with_small_fisher(Tipi.presets)
