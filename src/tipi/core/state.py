"""State as a typed value, and its one flat form, from which saving and `state_dict` follow.

A state is a frozen dataclass of tensors, numbers, strings, enums and further such dataclasses. It
is replaced and never edited, so keeping the old value is all that rollback and forking need.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.core.optimizers import OptimizerState

HELD = "held"
"""Where a method's state is a plain dictionary, an entry whose name starts so holds input data."""


def input_data(empty: Callable[[], Any] = lambda: torch.zeros(0)) -> Any:
    """Declare a field that holds inputs. Only an exact save keeps it; otherwise it is emptied."""
    return field(default_factory=empty, metadata={"input data": empty})


@dataclass(frozen=True)
class MovingAverage:
    value: Tensor = field(default_factory=lambda: torch.zeros(()))
    count: int = 0

    def add(self, term: Tensor, weight: float) -> Self:
        """The first term is taken whole."""
        value = self.value.lerp(term, weight) if self.count else term
        return replace(self, value=value.detach(), count=self.count + 1)


@dataclass(frozen=True)
class Counts:
    """What `Status` reports under the same names."""

    samples: int = 0
    batches: int = 0
    updates: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: Counts) -> Counts:
        return Counts(**{name: n + getattr(other, name) for name, n in vars(self).items()})

    def __sub__(self, other: Counts) -> Counts:
        return Counts(**{name: n - getattr(other, name) for name, n in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class AdapterState:
    """All that a stream changes. Reset, rollback and loading each restore one of these."""

    model: dict[str, Tensor] = field(default_factory=dict)
    """A snapshot of `ModelState`. The present state leaves it empty: the model has its tensors."""
    method: Any = field(default_factory=dict)
    """What `Method.start` gave, and the method has replaced since."""
    optimizer: OptimizerState = field(default_factory=OptimizerState)
    counts: Counts = field(default_factory=Counts)
    failure: str = ""
    """The error that has kept the method from learning since its last update."""


def leaves(state: Any, name: str = "", private: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """Each value's name, such as `optimizer/mean`, the value, and whether it is input data."""
    if is_dataclass(state):
        for item in fields(state):
            inputs = private or "input data" in item.metadata
            yield from leaves(getattr(state, item.name), f"{name}{item.name}/", inputs)
    elif isinstance(state, dict):
        for key, value in state.items():
            yield f"{name}{key}", value, private or f"{name}{key}".startswith(f"method/{HELD}")
    elif state is not None:
        yield name.removesuffix("/"), state, private


def flatten(state: AdapterState, *, inputs: bool) -> dict[str, Tensor]:
    found = leaves(state)
    return {name: _encode(name, value) for name, value, private in found if inputs or not private}


def unflatten[T](like: T, tensors: Mapping[str, Tensor], name: str = "") -> T:
    """The state that `tensors` stand for, of the type of `like`, which fills in for any missing."""
    value: Any = like
    if is_dataclass(value) and not isinstance(value, type):
        parts = {}
        for item in fields(value):
            empty = item.metadata.get("input data")
            own = empty() if empty else getattr(value, item.name)
            parts[item.name] = unflatten(own, tensors, f"{name}{item.name}/")
        value = replace(value, **parts)
    elif isinstance(value, dict):
        entries = {key.removeprefix(name): t for key, t in tensors.items() if key.startswith(name)}
        counts = isinstance(value, Counter)
        value = Counter({key: int(t) for key, t in entries.items()}) if counts else entries
    elif (tensor := tensors.get(name.removesuffix("/"))) is not None:
        value = _decode(tensor, like)
    return value  # type: ignore[no-any-return]


def without_inputs(state: AdapterState) -> AdapterState:
    return unflatten(state, flatten(state, inputs=False))


def _encode(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Enum | str):
        text = value.name if isinstance(value, Enum) else value
        return torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8)
    if isinstance(value, int):
        return torch.tensor(value)
    if isinstance(value, float):  # as its bits, which no change of device or type will round
        return torch.tensor(value, dtype=torch.float64, device="cpu").view(torch.int64)
    raise TipiError(
        f"{name} is a {type(value).__name__}, which cannot be saved; keep it in tensors, or if it "
        "is buffered input, save without exact=True"
    )


def _decode(tensor: Tensor, like: Any) -> Any:
    if isinstance(like, Enum | str):
        text = bytes(tensor.tolist()).decode()
        return type(like)[text] if isinstance(like, Enum) else text
    if isinstance(like, float):
        return tensor.cpu().view(torch.float64).item()
    return type(like)(tensor.item()) if isinstance(like, int) else tensor
