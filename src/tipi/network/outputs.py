"""Reading a predictive distribution from whatever the model returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.network.precision import widened
from tipi.network.trees import map_tensors, tensors_in

Task = Literal["classification", "dense", "multilabel", "regression"]
Form = Literal["logits", "probabilities", "log-probabilities"]

_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute", "Transpose")
_PASSES_ON = (*_RESHAPES, "Clone", "ToCopy", "Upsample")
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Reader:
    """How a model's output is to be understood."""

    task: Task
    width: int | None = None
    """How many outputs the model's head has."""
    linear: bool = False
    """Whether the head is a linear layer, which puts its outputs last."""
    pick: Callable[[Any], Tensor] | None = None
    sigmoid: bool | None = None
    """Whether the scores have been through a sigmoid, once a pass has shown it."""

    def scores(self, output: Any) -> Tensor:
        if self.pick:
            return self.pick(output)
        if isinstance(output, Tensor):
            return output
        named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        for name in ("logits", "out"):  # transformers; torchvision's segmenters
            if isinstance(found := named.get(name), Tensor):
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
    reader: Reader

    @cached_property
    def _picked(self) -> Tensor:
        return self.reader.scores(self.output)

    @cached_property
    def scores(self) -> Tensor:
        """The output's logits, probabilities or regression values, with classes in dimension 1."""
        scores = widened(self._picked)
        if scores.ndim == 1:
            return scores[:, None]
        first, last = (scores.shape[axis] == self.reader.width for axis in (1, -1))
        # Token logits are (B, T, C), whatever T happens to be. Maps are nearly always (B, C, H, W).
        classes_last = (last or not first) if scores.ndim == 3 else (last and not first)
        return (
            scores.movedim(-1, 1)
            if self.reader.linear and classes_last and scores.ndim > 2
            else scores
        )

    @cached_property
    def form(self) -> Form:
        scores = self.scores.detach()
        scores = scores[~scores.isnan().flatten(1).any(1)]
        tolerance = max(_TOLERANCE, torch.finfo(self._picked.dtype).eps * 2)
        if len(scores) and (scores >= 0).all() and ((scores.sum(1) - 1).abs() < tolerance).all():
            return "probabilities"
        if len(scores) and (scores <= 0).all() and (scores.logsumexp(1).abs() < tolerance).all():
            return "log-probabilities"
        return "logits"

    @cached_property
    def log_probabilities(self) -> Tensor:
        """Of shape (B, C, ...). Each label of a multi-label task is a choice of two classes."""
        scores, sigmoid = self.scores, self.reader.sigmoid
        if self.reader.task == "multilabel":
            logits = scores.logit(torch.finfo(scores.dtype).eps) if sigmoid else scores
            return functional.logsigmoid(torch.stack([logits, -logits], dim=1))
        if scores.shape[1] == 1 or sigmoid:
            raise TipiError(
                f"the model {'ends in a sigmoid' if sigmoid else 'has one output'}, which a "
                "softmax would misread; pass task='multilabel' or task='regression'"
            )
        if self.form == "probabilities":
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        # The floor keeps p·log p at zero for a class that is masked with -inf.
        return scores.log_softmax(1).clamp_min(-1e4)

    @cached_property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()

    def shows_sigmoid(self) -> bool:
        """Logits may lie in [0, 1] as well, so only the graph can tell."""
        try:
            node = self.scores.grad_fn
        except TipiError:  # a method that only moves statistics need not find the scores
            return False
        while node is not None and node.name().startswith(_PASSES_ON):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Sigmoid")

    def with_scores(self, scores: Tensor) -> Prediction:
        if not any(tensor is self._picked for tensor in tensors_in(self.output)):
            raise TipiError(
                "this method rewrites the logits, so output= must pick a whole tensor of the "
                "model's output; do any slicing inside the model"
            )
        output = map_tensors(lambda t: scores if t is self._picked else t, self.output)
        return Prediction(output, self.reader)
