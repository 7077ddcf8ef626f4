"""torch.optim's update rules on one vector, with their moments in the method's memory.

Their state is then rolled back, reset, forked and moved with the rest.
"""

from typing import Literal

import torch
from torch import Tensor

from tipi.methods.step import Memory

Optimizer = Literal["sgd", "nesterov", "adam"]


def direction(optimizer: Optimizer, gradient: Tensor, memory: Memory) -> Tensor:
    """What to subtract from the weights, before it is multiplied by the rate."""
    if optimizer == "adam":
        return torch.div(*adam_moments(gradient, memory))
    memory["velocity"] = velocity = 0.9 * memory.get("velocity", 0.0) + gradient
    return gradient + 0.9 * velocity if optimizer == "nesterov" else velocity


def adam_moments(
    gradient: Tensor, memory: Memory, square_weight: float = 0.001
) -> tuple[Tensor, Tensor]:
    """The recent gradients' mean, and their root mean square."""
    zero = gradient.new_zeros(())
    memory["steps"] = steps = memory.get("steps", zero) + 1
    memory["mean"] = mean = memory.get("mean", zero).lerp(gradient, 0.1)
    memory["square"] = square = memory.get("square", zero).lerp(gradient.square(), square_weight)
    return mean / (1 - 0.9**steps), (square / (1 - (1 - square_weight) ** steps)).sqrt() + 1e-8


def forget(memory: Memory) -> None:
    for name in ("velocity", "steps", "mean", "square"):
        memory.pop(name, None)
