"""T3A (Iwasawa and Matsuo, 2021): replace the head with prototypes of confident features."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.core.layers import find_head
from tipi.core.network import Network
from tipi.core.state import input_data
from tipi.methods.features import observe_features
from tipi.methods.method import Method, Need
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count
from tipi.methods.step import Step
from tipi.tasks import Classification
from tipi.tasks.outputs import OutputParser, Prediction


@dataclass(frozen=True, kw_only=True)
class Supports:
    """Each support has a row in the first three."""

    features: Tensor = input_data()
    """A sample can be recognised, and in part rebuilt, from its features."""
    labels: Tensor
    entropies: Tensor
    sums: Tensor
    """Of each class's features. Normalised, they are the prototypes."""


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class T3a(Method):
    name: ClassVar[str] = "t3a"

    supports: Count = 20
    """How many features each class keeps."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "raw logits", "a linear head"}

    @torch.no_grad()
    def start(self, network: Network, source: Iterable[Step] | None) -> Supports:
        weight, logits = network.head.weight, network.head(network.head.weight)
        prediction = Prediction(logits, logits, OutputParser(Classification()))
        return _supports(*_columns(weight, prediction), classes=len(weight))

    def predict(self, step: Step[Supports]) -> Prediction:
        return _classify(*observe_features(self, step), step.state)

    @torch.no_grad()
    def adapt(self, step: Step[Supports]) -> Prediction:
        features, prediction = observe_features(self, step)
        old, known = step.state, step.state.features
        if not len(known):  # they were not saved, so each support stands for the mean of its class
            known = old.sums[old.labels] / old.labels.bincount()[old.labels, None]
        pairs = zip((known, old.labels, old.entropies), _columns(features, prediction), strict=True)
        known, labels, entropies = map(torch.cat, pairs)

        order = entropies.argsort(stable=True)
        ranked, by_class = labels[order].sort(stable=True)
        rank = torch.arange(len(ranked), device=ranked.device) - torch.searchsorted(ranked, ranked)
        kept = order[by_class][rank < self.supports]
        step.state = _supports(known[kept], labels[kept], entropies[kept], classes=len(old.sums))
        step.updates += not step.state.sums.equal(old.sums)
        return _classify(features, prediction, step.state)

    def export(self, model: nn.Module, state: Supports) -> None:
        head: Any = find_head(model)
        uses = sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False))
        if uses != 1:
            raise TipiError(
                f"{self.name}'s prototypes cannot be written as weights, because the head's are "
                "shared with another layer or reparametrised; deploy the adapter itself"
            )
        head.weight.copy_(functional.normalize(state.sums))
        if head.bias is not None:
            head.bias.zero_()


def _columns(features: Tensor, prediction: Prediction) -> tuple[Tensor, Tensor, Tensor]:
    return functional.normalize(features), prediction.scores.argmax(1), prediction.entropy()


def _supports(features: Tensor, labels: Tensor, entropies: Tensor, *, classes: int) -> Supports:
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return Supports(features=features, labels=labels, entropies=entropies, sums=sums)


def _classify(features: Tensor, prediction: Prediction, supports: Supports) -> Prediction:
    return prediction.with_scores(features @ functional.normalize(supports.sums).T)
