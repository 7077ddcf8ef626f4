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
    zero = gradient.new_zeros(())
    if optimizer != "adam":
        memory["velocity"] = 0.9 * memory.get("velocity", zero) + gradient
        return (
            gradient + 0.9 * memory["velocity"] if optimizer == "nesterov" else memory["velocity"]
        )
    memory["steps"] = steps = memory.get("steps", zero) + 1
    memory["mean"] = mean = torch.lerp(memory.get("mean", zero), gradient, 0.1)
    memory["square"] = square = torch.lerp(memory.get("square", zero), gradient.square(), 0.001)
    return mean / (1 - 0.9**steps) / ((square / (1 - 0.999**steps)).sqrt() + 1e-8)


def forget(memory: Memory) -> None:
    for name in ("velocity", "steps", "mean", "square"):
        memory.pop(name, None)
