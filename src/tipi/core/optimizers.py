"""torch.optim's update rules on one vector, with their moments as a value."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import torch
from torch import Tensor

Optimizer = Literal["sgd", "nesterov", "adam"]
_zero = partial(torch.zeros, ())


@dataclass(frozen=True, kw_only=True)
class OptimizerState:
    velocity: Tensor = field(default_factory=_zero)
    """SGD's momentum."""
    steps: int = 0
    """Adam's, over which `mean` and `square` average the gradient and its square."""
    mean: Tensor = field(default_factory=_zero)
    square: Tensor = field(default_factory=_zero)

    def direction(self, optimizer: Optimizer, gradient: Tensor) -> tuple[Tensor, Self]:
        """What to subtract from the weights, before the rate; and the next state."""
        if optimizer == "adam":
            mean, size, state = self.adam(gradient)
            return mean / size, state
        velocity = 0.9 * self.velocity + gradient
        change = gradient + 0.9 * velocity if optimizer == "nesterov" else velocity
        return change, replace(self, velocity=velocity)

    def adam(
        self, gradient: Tensor, mean_weight: float = 0.1, square_weight: float = 0.001
    ) -> tuple[Tensor, Tensor, Self]:
        """The recent gradients' mean and root mean square, and the next state."""
        steps, mean = self.steps + 1, self.mean.to(gradient).lerp(gradient, mean_weight)
        square = self.square.to(gradient).lerp(gradient.square(), square_weight)
        size = (square / (1 - (1 - square_weight) ** steps)).sqrt() + 1e-8
        return (
            mean / (1 - (1 - mean_weight) ** steps),
            size,
            replace(self, steps=steps, mean=mean, square=square),
        )
