"""LAME (Boudiaf et al., 2022): give like answers to the samples of a batch with like features."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from tipi.core.network import Network
from tipi.methods.features import observe_features
from tipi.methods.method import Method, Need
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction

_MOST_ROUNDS = 100
_TOLERANCE = 1e-8


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Lame(Method):
    """It keeps no state, and answers a batch with log-probabilities."""

    name: ClassVar[str] = "lame"

    affinity: Literal["rbf", "knn", "linear"] = "rbf"
    neighbours: Count = 5
    """Those that "knn" links. The last of them, counting the sample itself, sets "rbf"'s width."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "raw logits", "a linear head"}

    def answers_by_batch(self, network: Network) -> bool:
        return True

    def predict(self, step: Step) -> Prediction:
        features, prediction = observe_features(self, step)
        if len(features) == 1:
            return prediction
        # A sample that the model answers with NaN must not pass it on to the others.
        good = ~prediction.probabilities.isnan().any(1)
        scores = prediction.scores.clone()
        if good.any():
            affinities = self._affinities(functional.normalize(features[good]))
            scores[good] = _propagate((prediction.probabilities[good] + 1e-10).log(), affinities)
        return prediction.with_scores(scores)

    def _affinities(self, features: Tensor) -> Tensor:
        if self.affinity == "linear":
            return features @ features.T
        # From products, the small distances between frames of one scene would be rounding noise.
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        ranked, nearest = distances.sort(stable=True)
        if self.affinity == "knn":
            return torch.zeros_like(distances).scatter_(1, nearest[:, 1 : self.neighbours + 1], 1)
        width = ranked[:, : self.neighbours][:, -1].mean().clamp_min(1e-12)  # zero among copies
        return (-(distances / width).square() / 2).exp()


def _propagate(log_p: Tensor, affinities: Tensor) -> Tensor:
    """Minimise the KL from the model's answers less the agreement of neighbours, by its bound."""
    y, before = log_p.softmax(1), math.inf
    for rounds in range(1, _MOST_ROUNDS + 1):
        logits = torch.addmm(log_p, affinities, y)
        y = logits.softmax(1)
        energy = -logits.logsumexp(1).sum().item()  # equal to Σ y·(ln y - logits)
        if rounds > 2 and abs(energy - before) <= _TOLERANCE * abs(before):
            break
        before = energy
    return logits.log_softmax(1)
