"""T3A (Iwasawa and Matsuo, 2021): replace the head with prototypes of confident features."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.methods.losses import entropy
from tipi.methods.method import Method, Need
from tipi.methods.step import Memory, Step
from tipi.network.layers import find_head
from tipi.network.network import Network
from tipi.network.outputs import Prediction, Reader


@dataclass(frozen=True, kw_only=True)
class T3a(Method):
    name: ClassVar[str] = "t3a"

    supports: int = 20
    """How many features each class keeps."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "raw logits", "a linear head"}

    @torch.no_grad()
    def start(self, network: Network, source: Iterable[Step] | None) -> Memory:
        head = network.head
        store = _entries(head.weight, Prediction(head(head.weight), Reader("classification")))
        return _with_sums(store, len(head.weight))

    def predict(self, step: Step) -> Prediction:
        return _classify(*self._features(step), step.memory)

    @torch.no_grad()
    def adapt(self, step: Step) -> Prediction:
        features, prediction = self._features(step)
        new = _entries(features, prediction)
        old = step.memory
        if "held features" not in old:  # each support then stands for the mean of its class
            counts = old["labels"].bincount()[old["labels"], None]
            old = old | {"held features": old["sums"][old["labels"]] / counts}
        store = {name: torch.cat([old[name], new[name]]) for name in new}

        order = store["entropies"].argsort(stable=True)
        labels, by_class = store["labels"][order].sort(stable=True)
        rank = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
        kept = order[by_class][rank < self.supports]
        store = {name: values[kept] for name, values in store.items()}
        step.memory.update(_with_sums(store, len(old["sums"])))
        step.updates += 1
        return _classify(features, prediction, step.memory)

    def export(self, model: nn.Module, memory: Memory) -> None:
        head: Any = find_head(model)
        uses = sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False))
        if uses != 1:
            raise TipiError(
                f"{self.name}'s prototypes cannot be written as weights, because the head's are "
                "shared with another layer or reparametrised; deploy the adapter itself"
            )
        head.weight.copy_(functional.normalize(memory["sums"]))
        if head.bias is not None:
            head.bias.zero_()

    def _features(self, step: Step) -> tuple[Tensor, Prediction]:
        head = step.network.head
        calls: list[tuple[Tensor, Tensor]] = []
        with head.register_forward_hook(lambda _, args, logits: calls.append((args[0], logits))):
            prediction = self.observe(step)
        scores = prediction.scores
        if not (calls and torch.equal(calls[-1][1].nan_to_num(), scores.nan_to_num())):
            raise TipiError(
                f"{self.name} needs a linear head, but the logits do not come straight from the "
                "model's last linear layer; choose another method"
            )
        return calls[-1][0], prediction


def _entries(features: Tensor, prediction: Prediction) -> Memory:
    return {
        # A sample can be recognised, and in part rebuilt, from its features.
        "held features": functional.normalize(features),
        "labels": prediction.scores.argmax(1),
        "entropies": entropy(prediction),
    }


def _with_sums(store: Memory, classes: int) -> Memory:
    features = store["held features"]
    sums = features.new_zeros(classes, features.shape[1])
    return store | {"sums": sums.index_add_(0, store["labels"], features)}


def _classify(features: Tensor, prediction: Prediction, store: Memory) -> Prediction:
    return prediction.with_scores(features @ functional.normalize(store["sums"]).T)
