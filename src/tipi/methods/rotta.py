"""RoTTA (Yuan et al., 2023): a mean teacher that learns from a class-balanced memory."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tipi.core.network import Network
from tipi.core.optimizers import Optimizer
from tipi.core.state import input_data
from tipi.core.statistics import RUNNING, Statistics
from tipi.methods.augmentations import augment
from tipi.methods.method import Need
from tipi.methods.registry import METHODS
from tipi.methods.robust_norm import RobustNorm
from tipi.methods.settings import Count, NonNegative
from tipi.methods.step import Step
from tipi.methods.teacher import MeanTeacher, StudentState
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import cross_entropy


class MemoryItem(NamedTuple):
    image: Tensor
    label: int
    """The teacher's, when the sample arrived."""
    uncertainty: float
    """Its entropy then, as a share of ln C."""
    arrival: int
    """How many samples came before it."""


@dataclass(frozen=True, kw_only=True)
class RottaState(StudentState):
    moments: Tensor
    """The student's running means and variances. The model's are the teacher's."""
    seen: int = 0
    # The memory: each `MemoryItem` has a row in these.
    images: Tensor = input_data()
    labels: Tensor = input_data()
    uncertainties: Tensor = input_data()
    arrivals: Tensor = input_data()


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Rotta(MeanTeacher):
    name: ClassVar[str] = "rotta"

    optimizer: Optimizer = "adam"
    rate: NonNegative = 0.001
    capacity: Count = 64
    """How many samples the memory holds."""
    period: Count = 64
    """Take a step on the memory after this many samples, whatever the batch size."""
    statistics_momentum: NonNegative = 0.05
    """How far each step moves the running statistics toward the memory's."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "images"}

    @property
    def statistics(self) -> Statistics:
        return Statistics(share=0.0, momentum=self.statistics_momentum)

    def start(self, network: Network, source: Iterable[Step] | None) -> RottaState:
        return RottaState(student=network.state.weights(), moments=network.state.moments())

    def admit(self, step: Step) -> Step:
        if len(step.inputs.rows) > 1:
            raise self._refusal(["images alone to remember, but each sample has other arguments"])
        return replace(super().admit(step), moves_statistics=False)  # only the memory moves them

    def adapt(self, step: Step[RottaState]) -> Prediction:
        return super().adapt(step) if step.differentiable else self.learn(step)

    def learn(self, step: Step[RottaState]) -> Prediction:
        with torch.no_grad():
            prediction = self.observe(step)
        labels, classes = prediction.scores.argmax(1), prediction.scores.shape[1]
        uncertainties = prediction.entropy() / prediction.max_entropy()

        old, x = step.state, step.x
        memory = _samples(old.images, old.labels, old.uncertainties, old.arrivals)
        if old.images.shape[1:] != x.shape[1:]:  # images of two sizes cannot share a batch
            memory = []
        for sample in _samples(x, labels, uncertainties, old.seen + torch.arange(len(x))):
            memory = self._offer(memory, sample, classes)
            if (seen := sample.arrival + 1) % self.period == 0:
                self._rehearse(step, memory, seen)
        step.update(
            seen=old.seen + len(x),
            images=torch.stack([sample.image for sample in memory]),
            labels=labels.new_tensor([sample.label for sample in memory]),
            uncertainties=uncertainties.new_tensor([sample.uncertainty for sample in memory]),
            arrivals=labels.new_tensor([sample.arrival for sample in memory]),
        )
        return prediction

    def _offer(self, memory: list[MemoryItem], new: MemoryItem, classes: int) -> list[MemoryItem]:
        """Where there is no room, the stalest and least sure goes, which may be the newcomer."""
        counts = Counter(sample.label for sample in memory)
        if counts[new.label] >= self.capacity / classes:
            crowded = {new.label}
        elif len(memory) >= self.capacity:
            most = max(counts.values())
            crowded = {label for label, count in counts.items() if count == most}
        else:
            return [*memory, new]

        def score(sample: MemoryItem) -> float:
            age = (new.arrival - sample.arrival) / self.capacity
            return 1 / (1 + math.exp(-age)) + sample.uncertainty

        worst = max([new, *(sample for sample in memory if sample.label in crowded)], key=score)
        return [sample for sample in (*memory, new) if sample is not worst]

    def _rehearse(self, step: Step[RottaState], memory: list[MemoryItem], seen: int) -> None:
        """The student learns to give, on an augmented memory, the teacher's answers on it."""
        x, model = torch.stack([sample.image for sample in memory]), step.network.state
        teacher = RobustNorm(model.statistics_layers, model.moments(), self.statistics_momentum)
        with torch.no_grad(), teacher.applied():
            log_p = step.run(RUNNING, x).log_probabilities
        model.assign_moments(teacher.moments)
        if not step.differentiable:
            return

        ages = log_p.new_tensor([seen - sample.arrival for sample in memory]) / self.capacity
        view = augment(x, step.network.normalization, step.generator, strong=True)
        student = RobustNorm(model.statistics_layers, step.state.moments, self.statistics_momentum)
        with self.training_student(step), student.applied():
            losses = cross_entropy(log_p, step.run(RUNNING, view).log_probabilities)
            self.descend(step, step.gradient(((-ages).sigmoid() * losses).mean()), self.rate)
        step.update(moments=student.moments)


def _samples(images: Tensor, *columns: Tensor) -> list[MemoryItem]:
    return list(map(MemoryItem, images, *(column.tolist() for column in columns), strict=True))
