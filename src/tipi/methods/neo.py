"""NEO (Murphy et al., 2025): centre the features at the origin before the head."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.core.layers import find_head
from tipi.core.network import Network
from tipi.methods.features import observe_features
from tipi.methods.method import Method, Need
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


@dataclass(frozen=True)
class NeoState:
    mean: Tensor
    """Of the features."""
    samples: int = 0


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Neo(Method):
    name: ClassVar[str] = "neo"

    momentum: NonNegative | None = None
    """Each batch's part in the mean. By default all samples so far count alike."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.momentum or 0) > 1:
            raise TipiError(f"{self.name}'s momentum must be at most 1, not {self.momentum}")

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "raw logits", "a linear head"}

    def start(self, network: Network, source: Iterable[Step] | None) -> NeoState:
        return NeoState(torch.zeros_like(network.head.weight[0]))

    def predict(self, step: Step[NeoState]) -> Prediction:
        return _centred(step, observe_features(self, step)[1])

    @torch.no_grad()
    def adapt(self, step: Step[NeoState]) -> Prediction:
        features, prediction = observe_features(self, step)
        samples = step.state.samples + len(features)
        share = len(features) / samples if self.momentum is None else self.momentum
        step.state = NeoState(step.state.mean.lerp(features.mean(0), share), samples)
        step.updates += share > 0
        return _centred(step, prediction)

    def export(self, model: nn.Module, state: NeoState) -> None:
        head: Any = find_head(model)
        if sum(p is head.bias for _, p in model.named_parameters(remove_duplicate=False)) != 1:
            raise TipiError(
                f"{self.name}'s mean cannot be written as weights, because the head has no bias "
                "of its own; deploy the adapter itself"
            )
        head.bias.sub_(head.weight @ state.mean)


def _centred(step: Step[NeoState], prediction: Prediction) -> Prediction:
    """The head is linear, so a shift of its input is a shift of the logits."""
    return prediction.with_scores(prediction.scores - step.network.head.weight @ step.state.mean)
