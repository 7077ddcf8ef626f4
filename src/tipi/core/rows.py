"""The one place that knows which parts of a call and of its output have a row for each sample.

Shapes alone cannot tell: CLIP may get as many prompts as images, and a sequence may be as long as
its batch. So `guesses` lists what the shapes allow, and `core.probe` tries each on the model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.common.trees import KeyPath, children, nodes, replaced

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]
type Rows = Any
"""A tensor, an array or a list, with one entry for each sample."""


class BatchAxis(NamedTuple):
    axis: int
    ndim: int
    """Of the whole part. With fewer, the model has squeezed a lone sample's batch away."""


@dataclass(frozen=True)
class Layout:
    inputs: tuple[KeyPath, ...]
    """The parts of the arguments that have rows. The first is the one that methods perturb."""
    outputs: dict[KeyPath, BatchAxis] = field(default_factory=dict)
    separable: bool = False
    """Whether a batch may be answered in parts, and their outputs joined."""

    def batched(self, output: Any) -> Any:
        """An output with the batch dimension in every part that has rows."""
        squeezed = {
            path: part.unsqueeze(self.outputs[path].axis)
            for path, part in nodes(output)
            if path in self.outputs and len(_shape(part)) < self.outputs[path].ndim
        }
        return replaced(output, squeezed) if squeezed else output

    def join(self, outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
        """One output for a batch that was answered in parts. None if their shapes differ."""
        if len(outputs) == 1:
            return outputs[0]
        found = [self._rows(output, size) for output, size in zip(outputs, sizes, strict=True)]
        shapes = [{path: _shape(rows)[1:] for path, rows in each.items()} for each in found]
        if found[0].keys() != self.outputs.keys() or any(each != shapes[0] for each in shapes):
            return None
        return self._put(
            outputs[0], {p: concatenate([each[p] for each in found]) for p in found[0]}
        )

    def spread(self, output: Any, size: int, answered: Tensor) -> Any:
        """Put the first of an output's `size` rows where `answered` is true, and NaN elsewhere."""
        found = self._rows(output, size)
        return self._put(output, {path: _spread(rows, answered) for path, rows in found.items()})

    def _rows(self, output: Any, size: int) -> dict[KeyPath, Rows]:
        """The output's parts that have rows, with the batch first."""
        parts = {path: part for path, part in nodes(self.batched(output)) if path in self.outputs}
        found = {path: _moved(part, self.outputs[path].axis, 0) for path, part in parts.items()}
        return {path: rows for path, rows in found.items() if len(rows) == size}

    def _put(self, output: Any, found: dict[KeyPath, Rows]) -> Any:
        own, parts = dict(nodes(output)), {}
        for path, rows in found.items():
            axis, ndim = self.outputs[path]
            squeezed = len(rows) == 1 and len(_shape(own[path])) < ndim
            parts[path] = rows[0] if squeezed else _moved(rows, 0, axis)
        return replaced(output, parts)


def guesses(arguments: Arguments) -> list[tuple[KeyPath, ...]]:
    """For each way to read the input, it and all the other parts that are as long as it."""
    parts = {path: part for path, part in nodes(arguments) if len(path) > 1}
    main = main_input(parts)
    siblings = parts.get(main[:-1])
    # A list of tensors may hold the samples, or several inputs that each hold the whole batch.
    listed = isinstance(siblings, list | tuple) and all(map(torch.is_tensor, siblings))
    found = []
    for start in (main, main[:-1]) if listed else (main,):
        size = _shape(parts[start])[:1]
        others = [p for p, part in parts.items() if _shape(part)[:1] == size and _apart(p, start)]
        tensors = [path for path in others if isinstance(parts[path], Tensor)]
        outermost = [p for p in others if not any(p[:end] in others for end in range(len(p)))]
        found += [(start, *sorted(paths, key=str)) for paths in (outermost, tensors)]
    return list(dict.fromkeys(found))


def narrower(found: list[tuple[KeyPath, ...]]) -> Iterator[tuple[KeyPath, ...]]:
    """The guesses, then each with one part fewer, and so on."""
    for left_out in range(max(map(len, found))):
        for main, *others in (guess for guess in found if len(guess) > left_out):
            for kept in combinations(others, len(others) - left_out):
                yield main, *kept


def batch_axis(two: Any, three: Any) -> int | None:
    """The one dimension that tells a part of two samples' output from that of three."""
    if len(_shape(two)) != len(_shape(three)):
        return None
    sizes = list(zip(_shape(two), _shape(three), strict=True))
    return (
        sizes.index((2, 3)) if [pair for pair in sizes if pair[0] != pair[1]] == [(2, 3)] else None
    )


def output_rows(two: Any, three: Any) -> dict[KeyPath, BatchAxis | None]:
    """The batch axis of each part of an output that holds anything, from two outputs' shapes."""
    if (axis := batch_axis(two, three)) is not None:
        return {(): BatchAxis(axis, len(_shape(two)))}
    if not (parts := children(two)):
        return {} if two is None else {(): None}
    found = {key: output_rows(part, children(three).get(key)) for key, part in parts.items()}
    return {(key, *path): rows for key in found for path, rows in found[key].items()}


def leading_rows(output: Any, size: int) -> dict[KeyPath, BatchAxis]:
    """The best guess from one output, for a model that takes no other batch size."""
    if size == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,):
        return {(): BatchAxis(0, output.ndim + 1)}
    tensors = ((path, part) for path, part in nodes(output) if isinstance(part, Tensor))
    return {path: BatchAxis(0, t.ndim) for path, t in tensors if t.shape[:1] == (size,)}


def select(rows: Rows, chosen: Tensor | slice) -> Rows:
    if isinstance(chosen, slice) or isinstance(rows, Tensor):
        return rows[chosen]
    indices = torch.arange(len(rows))[chosen.cpu()].tolist()
    return rows[indices] if isinstance(rows, np.ndarray) else type(rows)(rows[i] for i in indices)


def concatenate(parts: Sequence[Rows]) -> Rows:
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain(*parts))


def main_input(parts: dict[KeyPath, Any]) -> KeyPath:
    """`pixel_values`, or else the tensor most like an image in the first argument that has any."""
    tensors = {path: t for path, t in parts.items() if isinstance(t, Tensor) and t.ndim}
    if not tensors:
        raise TipiError(
            "the call holds no tensor with a batch dimension; give the batch as a tensor, or as a "
            "list or a dictionary of tensors"
        )
    named = [path for path in tensors if "pixel_values" in path]
    first = [path for path in tensors if path[:2] == next(iter(tensors))[:2]]
    return max(named or first, key=lambda p: (tensors[p].is_floating_point(), tensors[p].ndim))


def _apart(first: KeyPath, second: KeyPath) -> bool:
    """Whether neither part lies within the other."""
    return first[: len(second)] != second[: len(first)]


def _shape(part: Any) -> tuple[int, ...]:
    if isinstance(part, Tensor | np.ndarray):
        return tuple(part.shape)
    return (len(part),) if type(part) in (list, tuple) else ()


def _moved(rows: Rows, source: int, destination: int) -> Rows:
    return rows if source == destination else rows.swapaxes(source, destination)


def _spread(rows: Rows, answered: Tensor) -> Rows:
    """Unanswered rows are NaN, -1 among whole numbers, and None in a list."""
    if not isinstance(rows, Tensor):
        answers = iter(rows)
        return [next(answers) if wanted else None for wanted in answered]
    fill = math.nan if rows.is_floating_point() else -1 if rows.is_signed() else 0
    spread = rows.new_full((len(answered), *rows.shape[1:]), fill)
    spread[answered] = rows[: int(answered.sum())].detach()
    return spread
