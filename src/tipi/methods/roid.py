"""ROID (Marsden et al., 2024): weighted self-training, pulled toward the source weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tipi.methods.augmentations import augment
from tipi.methods.losses import cross_entropy, entropy
from tipi.methods.method import Learner, Need, Presets, on_small_images
from tipi.methods.optimizers import Optimizer
from tipi.methods.step import Memory, Step
from tipi.network.network import Network
from tipi.network.outputs import Prediction
from tipi.network.statistics import BATCH


@dataclass(frozen=True, kw_only=True)
class Roid(Learner):
    name: ClassVar[str] = "roid"
    presets: ClassVar[Presets] = on_small_images(optimizer="adam", rate=0.001)

    optimizer: Optimizer = "nesterov"
    rate: float = 0.00025
    temperature: float = 1 / 3
    source_pull: float = 0.01
    prior_correction: bool = True
    window: int = 64
    """Lone samples are gathered, and learned from this many at a time."""

    @property
    def needs(self) -> set[Need]:
        needs: set[Need] = {"class logits", "images"}
        return needs | {"raw logits"} if self.prior_correction else needs

    def start(self, network: Network, source: Iterable[Step] | None) -> Memory:
        return {"source": network.weights()}

    def answers_by_batch(self, network: Network) -> bool:
        return self.prior_correction or super().answers_by_batch(network)

    def predict(self, step: Step) -> Prediction:
        return self._corrected(self.observe(step))

    def adapt(self, step: Step) -> Prediction:
        if len(step.x) > 1 or step.call.has_other_tensors:
            return self._corrected(super().adapt(step))
        with torch.no_grad():
            prediction = self.observe(step)
        held = step.memory.pop("held inputs", step.x[:0])
        held = torch.cat([held, step.x]) if held.shape[1:] == step.x.shape[1:] else step.x
        if len(held) < self.window:
            step.memory["held inputs"] = held
        else:
            step.call, step.moves_statistics = replace(step.call, x=held), False
            super().adapt(step)
        return prediction

    def learn(self, step: Step) -> Prediction:
        prediction = self.observe(step)
        p = prediction.probabilities
        with torch.no_grad():
            recent = step.memory.get("recent", torch.full_like(p[0], 1 / p.shape[1]))
            diversity = _stretch(1 - functional.cosine_similarity(p, recent[None]))
            kept = step.keep(
                step.everything, ~(diversity < diversity.mean()), otherwise="redundant"
            )
            weights = (diversity * _stretch(-entropy(prediction)) / self.temperature).exp()
            step.memory["recent"] = recent.lerp(p.mean(0), 0.1)

        capped = p[kept].clamp_max(0.99)
        likelihood_ratio = -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)
        changed = augment(step.x[kept], step.network.normalization, step.generator)
        log_p = prediction.log_probabilities[kept]
        log_q = step.run(BATCH, changed, rows=kept).log_probabilities
        consistency = (cross_entropy(log_p, log_q) + cross_entropy(log_q, log_p)) / 2

        loss = weights[kept] @ (likelihood_ratio + consistency) / len(p)
        self.descend(step, step.gradient(loss), self.rate)
        step.network.assign(step.network.weights().lerp(step.memory["source"], self.source_pull))
        return prediction

    @torch.no_grad()
    def _corrected(self, prediction: Prediction) -> Prediction:
        """Scale the logits by the batch's smoothed class prior. They are no longer calibrated."""
        samples, classes = prediction.scores.shape
        if not self.prior_correction or samples == 1:
            return prediction
        prior = prediction.probabilities.mean(0)
        smoothing = max(1 / samples, 1 / classes) / prior.max()
        return prediction.with_scores(
            prediction.scores * (prior + smoothing) / (1 + smoothing * classes)
        )


def _stretch(values: Tensor) -> Tensor:
    """Min-max scaling. Equal values, which have no range, all become 0."""
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)
