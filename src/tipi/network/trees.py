"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_tensors(
    change: Callable[[Tensor], Tensor],
    value: Any,
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """Rebuild `value`, in its own container types, with `change` applied to every tensor.

    Whatever is neither a tensor nor a container goes through `other`.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(change, item, other)
        return mapping
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item, other) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    fields = getattr(value, "__dict__", {})
    plain = not callable(value) and any(isinstance(item, Tensor) for item in fields.values())
    if plain or dataclasses.is_dataclass(type(value)):
        record = copy.copy(value)
        for name in fields or value.__dataclass_fields__:
            object.__setattr__(record, name, map_tensors(change, getattr(value, name), other))
        return record
    return other(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def map_rows(change: Callable[[Tensor], Tensor], value: Any, *, rows: int) -> Any:
    """Apply `change` only to the tensors that hold one row per sample."""
    return map_tensors(lambda t: change(t) if t.shape[:1] == (rows,) else t, value)


def join_rows(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """One output for a batch that was run in parts, or None unless it is all rows of tensors."""
    if len(outputs) == 1:
        return outputs[0]
    opaque: list[Any] = []
    map_tensors(lambda t: t, outputs[0], opaque.append)
    found = [tensors_in(output) for output in outputs]
    shapes = [[t.shape for t in tensors] for tensors in found]
    expected = [[(n, *t.shape[1:]) for t in found[0]] for n in rows]
    if shapes != expected or any(value is not None for value in opaque):
        return None
    joined = {id(parts[0]): torch.cat(parts) for parts in zip(*found, strict=True)}
    return map_tensors(lambda t: joined[id(t)], outputs[0])
