"""A learned linear layer before the head. SPA and ZeroSiam use it in their losses only."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from tipi.core.network import Network
from tipi.core.optimizers import Optimizer, OptimizerState


@dataclass(frozen=True)
class Projector:
    weight: Tensor
    optimizer: OptimizerState = field(default_factory=OptimizerState)

    @classmethod
    def identity(cls, network: Network) -> Self:
        like = network.head.weight
        return cls(torch.eye(like.shape[1], dtype=like.dtype, device=like.device))

    def learning(self) -> Self:
        """A copy whose weight takes a gradient. A state's own tensors never do."""
        return replace(self, weight=self.weight.detach().requires_grad_())

    def project(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight)

    def before_head(self, network: Network) -> RemovableHandle:
        """A context in which the head's input passes through this layer."""
        handle: RemovableHandle = network.head.register_forward_pre_hook(
            lambda _, args: self.project(args[0])
        )
        return handle

    def descended(self, optimizer: Optimizer, gradient: Tensor, rate: float) -> Self:
        direction, state = self.optimizer.direction(optimizer, gradient)
        return replace(self, weight=self.weight.detach() - rate * direction, optimizer=state)
