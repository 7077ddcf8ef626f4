"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Rebuild `value`, in its own container types, with `change` applied to every tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(change, item)
        return mapping
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    fields = getattr(value, "__dict__", {})
    plain = not callable(value) and any(isinstance(item, Tensor) for item in fields.values())
    if plain or dataclasses.is_dataclass(type(value)):
        record = copy.copy(value)
        for name in fields or value.__dataclass_fields__:
            object.__setattr__(record, name, map_tensors(change, getattr(value, name)))
        return record
    return value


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
    """One output for a batch that was run in parts. A scalar, such as a loss, is their mean."""

    def join(parts: Sequence[Tensor]) -> Tensor:
        if [part.shape[:1] for part in parts] == [(n,) for n in rows]:
            return torch.cat(list(parts))
        if parts[0].ndim == 0 and parts[0].is_floating_point():
            return torch.stack(list(parts)) @ parts[0].new_tensor(rows) / sum(rows)
        return parts[0]

    if len(outputs) == 1:
        return outputs[0]
    columns = zip(*map(tensors_in, outputs), strict=True)
    joined = {id(parts[0]): join(parts) for parts in columns}
    return map_tensors(lambda t: joined[id(t)], outputs[0])
