"""What methods may ask about a prediction, whatever the task. Losses are per sample, in nats."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from torch import Tensor

from tipi.common.registry import Registry

if TYPE_CHECKING:
    from tipi.tasks.outputs import Prediction

Divergence = Literal["reverse-kl", "forward-kl", "jensen-shannon"]


class Task(ABC):
    """The rules below hold for any task whose answers are categorical distributions."""

    name: ClassVar[str]
    has_classes: ClassVar[bool] = True
    exclusive: ClassVar[bool] = True
    """Whether choosing one class rules out the others."""
    one_class_per_sample: ClassVar[bool] = False

    @abstractmethod
    def log_probabilities(self, prediction: Prediction) -> Tensor:
        """Of shape (B, C, ...), with a distribution along dimension 1."""

    def label_probabilities(self, prediction: Prediction) -> Tensor:
        """The probability of each of the model's outputs, as users are shown it."""
        return prediction.probabilities

    def entropy(self, prediction: Prediction) -> Tensor:
        return cross_entropy(prediction.log_probabilities, prediction.log_probabilities)

    def max_entropy(self, prediction: Prediction) -> float:
        """ln C, the unit of the entropy margins."""
        return math.log(prediction.log_probabilities.shape[1])

    def divergence(self, kind: Divergence, perturbed: Prediction, clean: Prediction) -> Tensor:
        """Eq. 5's D. No gradient flows to the clean prediction."""
        log_p, log_q = perturbed.log_probabilities, clean.log_probabilities.detach()
        if kind == "reverse-kl":
            return _kl(log_p, log_q)
        if kind == "forward-kl":
            return _kl(log_q, log_p)
        log_middle = torch.logaddexp(log_p, log_q) - math.log(2)
        return (_kl(log_p, log_middle) + _kl(log_q, log_middle)) / 2

    def class_mix(self, prediction: Prediction, *, votes: int = 0) -> Tensor:
        """Each sample's distribution over the classes, of shape (B, C).

        With `votes`, only that many likeliest classes count, so that being unsure is no diversity.
        """
        p = prediction.probabilities
        if votes:
            p = torch.zeros_like(p).scatter_(1, p.topk(votes, 1).indices, 1.0)
        p = self._class_weights(p) + 1e-12
        return p / p.sum(1, keepdim=True)

    def _class_weights(self, p: Tensor) -> Tensor:
        return p.reshape(*p.shape[:2], -1).mean(2)


TASKS = Registry[type[Task]]("task")


def cross_entropy(log_p: Tensor, log_q: Tensor) -> Tensor:
    return sample_mean(-(log_p.exp() * log_q).sum(1))


def sample_mean(values: Tensor) -> Tensor:
    """Average over each sample's pixels, labels or outputs."""
    return values.reshape(len(values), -1).mean(1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return sample_mean((log_p.exp() * (log_p - log_q)).sum(1))
