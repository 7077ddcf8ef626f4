"""Telling a plain chain of layers, such as a VGG, from a model with shortcuts."""

import math
from typing import Any

import torch
from torch import Tensor

from tipi.core.statistics import Statistics
from tipi.methods.step import Step


def is_chain(step: Step) -> bool:
    """Whether every BatchNorm layer lies on every path. Shortcuts show soonest from the end."""
    pair = step.rows(slice(2))
    return all(_blocks(pair, layer) for layer in reversed(step.network.state.statistics_layers))


def _blocks(pair: Step, silenced: Any) -> bool:
    """Whether two samples get the same answer once this layer lets nothing through."""

    def silence(layer: Any, x: Tensor) -> None:
        if layer is silenced:
            layer.running_var.fill_(math.inf)

    with pair.network.state.untouched():
        answer = pair.run(Statistics(share=0.0, rewrite=silence))
    # Two sure answers can have all but the same probabilities.
    first, second = answer.log_probabilities if pair.task.has_classes else answer.scores
    return torch.allclose(first, second, rtol=1e-3, atol=1e-5)
