"""Trees: the nested lists, dictionaries and objects that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

type KeyPath = tuple[Any, ...]
"""The indices, keys and attribute names that lead to a part of a tree."""


def children(node: Any) -> dict[Any, Any]:
    if isinstance(node, MutableMapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if isinstance(node, Tensor | type) or (callable(node) and not dataclasses.is_dataclass(node)):
        return {}
    attributes = getattr(node, "__dict__", {})
    if dataclasses.is_dataclass(node) or any(isinstance(v, Tensor) for v in attributes.values()):
        return {name: getattr(node, name) for name in attributes or node.__dataclass_fields__}
    return {}


def nodes(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every part of a tree, containers before their contents."""
    yield path, tree
    for key, child in children(tree).items():
        yield from nodes(child, (*path, key))


def tensors_in(tree: Any) -> list[Tensor]:
    return [node for _, node in nodes(tree) if isinstance(node, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Rebuild a tree, in its own container types, with `change` applied to every tensor."""
    if isinstance(tree, Tensor):
        return change(tree)
    return _rebuilt(tree, {key: map_tensors(change, v) for key, v in children(tree).items()})


def replaced(tree: Any, parts: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """Rebuild a tree with other parts at the given paths."""
    if path in parts:
        return parts[path]
    return _rebuilt(tree, {k: replaced(v, parts, (*path, k)) for k, v in children(tree).items()})


def _rebuilt(node: Any, contents: dict[Any, Any]) -> Any:
    if not contents:
        return node
    if isinstance(node, tuple | list):
        return getattr(node, "_make", type(node))(contents.values())  # a named tuple has `_make`
    twin = copy.copy(node)
    for key, value in contents.items():
        if isinstance(twin, MutableMapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin
