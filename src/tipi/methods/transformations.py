"""The set of transformations that predictions should not depend on (section 3.2.1)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Search:
    """The maximisation in Eq. 5, for one batch."""

    x: Tensor
    divergence: Callable[[Tensor], Tensor]
    """From a transformed batch to one differentiable value per sample. Each call is a pass."""
    generator: torch.Generator


class TransformationSet(ABC):
    @abstractmethod
    def worst(self, search: Search) -> Tensor:
        """Transform each sample, within the set, so that its divergence is large."""


@dataclass(frozen=True)
class Ball(TransformationSet):
    """The l-infinity ball of Eq. 6. One step of the search is FGSM, and more are PGD."""

    radius: float | Tensor
    steps: int

    def worst(self, search: Search) -> Tensor:
        radius = torch.as_tensor(self.radius, dtype=search.x.dtype, device=search.x.device)
        # The gradient at the centre is zero, so the search has to start away from it.
        noise = (2 * uniform(search.x, search.generator) - 1) * radius
        for _ in range(self.steps):
            noise.requires_grad_()
            divergence = search.divergence(search.x + noise).sum()
            (slope,) = torch.autograd.grad(divergence, noise, materialize_grads=True)
            stride = radius * min(1, 2.5 / self.steps)  # enough to cross the ball
            noise = (noise.detach() + stride * slope.sign()).clamp(-radius, radius)
        return search.x + noise


@dataclass(frozen=True)
class Finite(TransformationSet):
    """A list of functions from a batch to a batch."""

    functions: Sequence[Callable[[Tensor], Tensor]]

    @torch.no_grad()
    def worst(self, search: Search) -> Tensor:
        candidates = [function(search.x.clone()) for function in self.functions]
        if len(candidates) == 1:
            return candidates[0]
        choice = torch.stack([search.divergence(x) for x in candidates]).argmax(0)
        return torch.stack(candidates)[choice, torch.arange(len(choice))]


def uniform(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)
