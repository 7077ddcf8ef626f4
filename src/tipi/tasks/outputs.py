"""Finding the scores in whatever the model returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.common.precision import widened
from tipi.common.trees import children, nodes, replaced, tensors_in
from tipi.tasks.task import Divergence, Task

_NAMES = ("logits", "out", "logits_per_image")  # transformers, torchvision's segmenters, CLIP
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class OutputParser:
    """How a model's output is to be understood."""

    task: Task
    width: int | None = None
    """How many outputs the model's head has."""
    linear: bool = False
    """Whether the head is a linear layer, which puts its outputs last."""
    pick: Callable[[Any], Tensor] | None = None
    sigmoid: bool = False
    """Whether the scores have been through a sigmoid."""
    batch_axis: int | None = 0
    """None if the scores do not have a row for each sample."""

    def find(self, output: Any) -> Tensor:
        """The tensor of scores, laid out as the model has it."""
        if self.pick:
            return self.pick(output)
        if isinstance(output, Tensor):
            return output
        named = not isinstance(output, tuple | list)
        for found in map(children(output).get, _NAMES):
            if isinstance(found, Tensor):
                return found
        tensors = [t for t in tensors_in(output) if t.ndim and t.is_floating_point()]
        if len(tensors) > 1:
            tensors = [t for t in tensors if self.width in t.shape[1:2]]
        # In a tuple, the main logits come before any auxiliary ones.
        if not tensors or (named and len(tensors) > 1):
            raise TipiError(
                f"cannot tell which part of the model's {type(output).__name__} holds the logits; "
                "pass output=, a function that picks them"
            )
        return tensors[0]


@dataclass(frozen=True)
class Prediction:
    """One pass's output, and the distribution that it stands for."""

    output: Any
    """As the model returned it."""
    batched: Any
    """The same, with the batch dimension that a model may squeeze away for a lone sample."""
    parser: OutputParser

    @property
    def task(self) -> Task:
        return self.parser.task

    @cached_property
    def _found(self) -> Tensor:
        return self.parser.find(self.batched)

    @cached_property
    def scores(self) -> Tensor:
        """The logits, probabilities or regression values, of shape (B, C, ...)."""
        scores = widened(self._found)
        if self.parser.batch_axis is None:
            raise TipiError(
                f"the model's scores, of shape {tuple(scores.shape)}, do not have a row for each "
                "sample; make the batch the input's first dimension, and one of the scores' own"
            )
        scores = scores.movedim(self.parser.batch_axis, 0) if self.parser.batch_axis else scores
        if scores.ndim == 1:
            return scores[:, None]
        first, last = (scores.shape[axis] == self.parser.width for axis in (1, -1))
        # Token logits are (B, T, C), whatever T happens to be. Maps are nearly always (B, C, H, W).
        classes_last = (last or not first) if scores.ndim == 3 else (last and not first)
        return scores.movedim(-1, 1) if self.parser.linear and classes_last else scores

    @cached_property
    def form(self) -> Literal["logits", "probabilities", "log-probabilities"]:
        scores = self.scores.detach()
        scores = scores[~scores.isnan().flatten(1).any(1)]
        tolerance = max(_TOLERANCE, torch.finfo(self._found.dtype).eps * 2)
        if len(scores) and (scores >= 0).all() and ((scores.sum(1) - 1).abs() < tolerance).all():
            return "probabilities"
        if len(scores) and (scores <= 0).all() and (scores.logsumexp(1).abs() < tolerance).all():
            return "log-probabilities"
        return "logits"

    @cached_property
    def log_probabilities(self) -> Tensor:
        return self.task.log_probabilities(self)

    @cached_property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()

    def entropy(self) -> Tensor:
        return self.task.entropy(self)

    def max_entropy(self) -> float:
        return self.task.max_entropy(self)

    def divergence(self, kind: Divergence, clean: Prediction) -> Tensor:
        return self.task.divergence(kind, self, clean)

    def class_mix(self, *, votes: int = 0) -> Tensor:
        return self.task.class_mix(self, votes=votes)

    def with_scores(self, scores: Tensor) -> Prediction:
        """This prediction, with other class logits of shape (B, C)."""
        if not (paths := [path for path, node in nodes(self.batched) if node is self._found]):
            raise TipiError(
                "this method rewrites the logits, so output= must pick a whole tensor of the "
                "model's output; do any slicing inside the model"
            )
        scores, parts = scores.movedim(0, self.parser.batch_axis or 0), dict(nodes(self.output))
        output = replaced(self.output, {path: scores.view_as(parts[path]) for path in paths})
        return Prediction(output, replaced(self.batched, dict.fromkeys(paths, scores)), self.parser)
