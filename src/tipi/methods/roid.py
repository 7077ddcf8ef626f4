"""ROID (Marsden et al., 2024): weighted self-training, pulled toward the source weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tipi.core.network import Network
from tipi.core.optimizers import Optimizer
from tipi.core.state import MovingAverage, input_data
from tipi.core.statistics import BATCH
from tipi.methods.augmentations import augment
from tipi.methods.method import Learner, Need, Presets, on_small_images
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count, NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import cross_entropy


@dataclass(frozen=True)
class RoidState:
    source: Tensor
    """The unadapted weights."""
    recent: MovingAverage
    """The mean prediction, which starts from the uniform one."""
    buffer: Tensor = input_data()
    """The lone samples that wait to be learned from."""


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Roid(Learner):
    name: ClassVar[str] = "roid"
    presets: ClassVar[Presets] = on_small_images(optimizer="adam", rate=0.001)

    optimizer: Optimizer = "nesterov"
    rate: NonNegative = 0.00025
    temperature: NonNegative = 1 / 3
    source_pull: NonNegative = 0.01
    prior_correction: bool = True
    window: Count = 64
    """Lone samples are gathered, and learned from this many at a time."""

    @property
    def needs(self) -> set[Need]:
        needs: set[Need] = {"class logits", "images"}
        return needs | {"raw logits"} if self.prior_correction else needs

    def start(self, network: Network, source: Iterable[Step] | None) -> RoidState:
        return RoidState(network.state.weights(), MovingAverage())

    def answers_by_batch(self, network: Network) -> bool:
        return self.prior_correction or super().answers_by_batch(network)

    def predict(self, step: Step) -> Prediction:
        return self._corrected(self.observe(step))

    def adapt(self, step: Step[RoidState]) -> Prediction:
        if len(step.x) > 1 or not step.inputs.is_only_x:
            return self._corrected(super().adapt(step))
        with torch.no_grad():
            prediction = self.observe(step)
        buffer = step.state.buffer
        buffer = torch.cat([buffer, step.x]) if buffer.shape[1:] == step.x.shape[1:] else step.x
        if len(buffer) < self.window:
            step.update(buffer=buffer)
        else:
            step.update(buffer=buffer[:0].clone())
            step.inputs, step.moves_statistics = step.inputs.with_rows(buffer), False
            super().adapt(step)
        return prediction

    def learn(self, step: Step[RoidState]) -> Prediction:
        prediction = self.observe(step)
        p = prediction.probabilities
        with torch.no_grad():
            if not (recent := step.state.recent).count:
                recent = recent.add(torch.full_like(p[0], 1 / p.shape[1]), 1)
            diversity = _stretch(1 - functional.cosine_similarity(p, recent.value[None]))
            kept = step.keep(
                step.everything, ~(diversity < diversity.mean()), otherwise="redundant"
            )
            weights = (diversity * _stretch(-prediction.entropy()) / self.temperature).exp()
            step.update(recent=recent.add(p.mean(0), 0.1))

        capped = p[kept].clamp_max(0.99)
        likelihood_ratio = -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)
        changed = augment(step.x[kept], step.network.normalization, step.generator)
        log_p = prediction.log_probabilities[kept]
        log_q = step.run(BATCH, changed, rows=kept).log_probabilities
        consistency = (cross_entropy(log_p, log_q) + cross_entropy(log_q, log_p)) / 2

        loss = weights[kept] @ (likelihood_ratio + consistency) / len(p)
        self.descend(step, step.gradient(loss), self.rate)
        model = step.network.state
        model.assign(model.weights().lerp(step.state.source, self.source_pull))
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
