"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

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
