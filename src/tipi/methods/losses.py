"""Losses between predictive distributions. Each gives one value per sample, in nats."""

import math
from typing import Literal

import torch
from torch import Tensor

from tipi.network.outputs import Prediction

Divergence = Literal["reverse-kl", "forward-kl", "jensen-shannon"]


def entropy(prediction: Prediction) -> Tensor:
    if prediction.reader.task == "regression":  # a Gaussian's does not depend on its mean
        return prediction.scores.new_zeros(len(prediction.scores))
    return cross_entropy(prediction.log_probabilities, prediction.log_probabilities)


def cross_entropy(log_p: Tensor, log_q: Tensor) -> Tensor:
    return _mean(-(log_p.exp() * log_q).sum(1))


def divergence(kind: Divergence, perturbed: Prediction, clean: Prediction) -> Tensor:
    """Eq. 5's D. No gradient flows to the clean prediction."""
    if clean.reader.task == "regression":
        # The KL between Gaussians of one variance, which is symmetric. The variance grows with
        # large outputs, so that the step does not depend on their unit.
        target = clean.scores.detach()
        variance = _mean(target.square()).clamp_min(1)
        return _mean((perturbed.scores - target).square()) / (2 * variance)
    log_p, log_q = perturbed.log_probabilities, clean.log_probabilities.detach()
    if kind == "reverse-kl":
        return _kl(log_p, log_q)
    if kind == "forward-kl":
        return _kl(log_q, log_p)
    log_middle = torch.logaddexp(log_p, log_q) - math.log(2)
    return (_kl(log_p, log_middle) + _kl(log_q, log_middle)) / 2


def most_entropy(prediction: Prediction) -> float:
    """ln C, the unit of the entropy margins."""
    return math.log(prediction.log_probabilities.shape[1])


def doubt(prediction: Prediction) -> Tensor:
    """The entropy, in units of EATA's margin between reliable samples and the rest."""
    if prediction.reader.task == "regression":
        return entropy(prediction)
    return entropy(prediction) / (0.4 * most_entropy(prediction))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return _mean((log_p.exp() * (log_p - log_q)).sum(1))


def _mean(values: Tensor) -> Tensor:
    """Average over pixels, labels or outputs."""
    return values.reshape(len(values), -1).mean(1)
