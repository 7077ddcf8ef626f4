"""Means that are plain at first, and moving once they have `horizon` terms."""

import torch
from torch import Tensor

from tipi.methods.step import Memory


def next_weight(memory: Memory, count: str, horizon: int) -> float:
    """Count one more term under the name `count`, and return its weight."""
    memory[count] = (memory.get(count, torch.tensor(0)) + 1).clamp_max(horizon)
    return 1 / int(memory[count])


def average(memory: Memory, name: str, value: Tensor, weight: float) -> Tensor:
    averaged: Tensor = memory.get(name, value).lerp(value, weight).nan_to_num()
    memory[name] = averaged
    return averaged
