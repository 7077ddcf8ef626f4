"""CoTTA (Wang et al., 2022): a mean teacher, averaged over views, and stochastic restoration."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tipi.core.network import Network
from tipi.core.optimizers import Optimizer
from tipi.core.statistics import BATCH
from tipi.methods.augmentations import augment
from tipi.methods.method import Need, Presets
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count, NonNegative
from tipi.methods.step import Step
from tipi.methods.teacher import MeanTeacher, StudentState
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import cross_entropy

_CIFAR = {"optimizer": "adam", "rate": 0.001, "restore_probability": 0.01, "symmetric": False}


@dataclass(frozen=True, kw_only=True)
class CottaState(StudentState):
    source: Tensor
    """The unadapted weights."""


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Cotta(MeanTeacher):
    name: ClassVar[str] = "cotta"
    presets: ClassVar[Presets] = {
        "cifar10": _CIFAR | {"confidence_gate": 0.92},
        "cifar100": _CIFAR | {"confidence_gate": 0.72},
        "digits": _CIFAR | {"confidence_gate": 0.92},  # the authors give none; these are CIFAR-10's
    }

    optimizer: Optimizer = "nesterov"
    parameters: str | Sequence[str] = "*"
    rate: NonNegative = 0.01
    confidence_gate: NonNegative = 0.1
    """Average over views when the source model's mean top probability is below this."""
    views: Count = 32
    restore_probability: NonNegative = 0.001
    """Of each of the student's weights returning to the source's, after each step."""
    symmetric: bool = True
    """Whether the cross-entropy is the mean of both directions."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "raw logits", "images"}

    def start(self, network: Network, source: Iterable[Step] | None) -> CottaState:
        weights = network.state.weights()
        return CottaState(student=weights, source=weights)

    def learn(self, step: Step[CottaState]) -> Prediction:
        target = self._teach(step)
        with self.training_student(step):
            log_p, log_q = target.log_probabilities, step.run(BATCH).log_probabilities
            loss = cross_entropy(log_p, log_q)
            if self.symmetric:
                loss = (loss + cross_entropy(log_q, log_p)) / 2
            self.descend(step, step.gradient(loss.mean()), self.rate)

        source = step.state.source
        draws = torch.rand(source.shape, generator=step.generator, device=step.x.device)
        step.update(student=source.where(draws < self.restore_probability, step.state.student))
        return target

    @torch.no_grad()
    def _teach(self, step: Step) -> Prediction:
        """The teacher's answer. `predict` gives its plain pass, which an export can match."""
        prediction = self.observe(step)
        if step.run_source(BATCH).probabilities.amax(1).mean() >= self.confidence_gate:
            return prediction
        normalization, logits = step.network.normalization, []
        for _ in range(self.views):
            view = augment(step.x, normalization, step.generator, strong=True)
            logits.append(step.run(BATCH, view).scores)
        return prediction.with_scores(torch.stack(logits).mean(0))
