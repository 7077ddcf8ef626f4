"""A deep copy that is independent of its original, where `copy.deepcopy` alone is not."""

import copy
import weakref
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

type Memo = dict[int, Any]


def clone[T](value: T, memo: Memo) -> T:
    """deepcopy shares functions, so a hook in the copy would go on writing into the original."""
    with _Detaching():
        twin = copy.deepcopy(value, memo)
    for holder, key, function in list(shared_functions(memo)):
        holder[key] = _rebound(function, memo)
    return twin


def shared_functions(memo: Memo) -> Iterator[tuple[Any, Any, Any]]:
    """The functions and weak references in a copy, each with its container and its key there."""
    for original, twin in memo.items():
        if original not in (id(twin), id(memo)):
            holder = twin if isinstance(twin, dict | list) else getattr(twin, "__dict__", {})
            for key, item in enumerate(holder) if isinstance(holder, list) else holder.items():
                if isinstance(item, FunctionType | partial | weakref.ref):
                    yield holder, key, item


def _rebound(value: Any, memo: Memo) -> Any:
    """`value`, or one like it that refers to the copies of what it refers to."""
    if isinstance(value, partial) and (inner := _rebound(value.func, memo)) is not value.func:
        return partial(inner, *value.args, **value.keywords)
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, weakref.ref) and id(value()) in memo:
        return weakref.ref(memo[id(value())])
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if not isinstance(value, FunctionType):
        return value

    memo[id(value)] = value  # a function may refer to itself
    cells = [cell for cell in value.__closure__ or () if cell != CellType()]  # some may be empty
    captured = [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    names = value.__globals__.keys() & value.__code__.co_names
    moved = {n: memo[id(g)] for n in names if memo.get(id(g := value.__globals__[n]), g) is not g}
    if not moved and all(_rebound(each, memo) is each for each in captured):
        return value
    closure = {
        id(cell): CellType(twin)
        for cell in cells
        if (twin := _rebound(cell.cell_contents, memo)) is not cell.cell_contents
    }
    memo[id(value)] = function = FunctionType(
        value.__code__,
        value.__globals__ | moved if moved else value.__globals__,
        value.__name__,
        tuple(_rebound(each, memo) for each in value.__defaults__ or ()),
        tuple(closure.get(id(cell), cell) for cell in value.__closure__ or ()),
        value.__kwdefaults__,
    )
    vars(function).update(vars(value))
    return function


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a tensor with a gradient history, as caches and weight_norm keep."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
