"""Checking a settings dataclass against its own annotations."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, Union, get_args, get_origin

from tipi.common.errors import TipiError

type Count = int
type NonNegative = float

_NUMBERS: dict[Any, tuple[type, float, str]] = {
    int: (Integral, -math.inf, "a whole number"),
    float: (Real, -math.inf, "a number"),
    Count: (Integral, 1, "a whole number from 1"),
    NonNegative: (Real, 0, "a number from 0"),
}


def check_settings(settings: Any) -> None:
    for field in dataclasses.fields(settings):
        if not _fits(value := getattr(settings, field.name), field.type):
            wanted = _describe(field.type)
            raise TipiError(f"{settings.name}'s {field.name} must be {wanted}, not {value!r}")


def _fits(value: Any, hint: Any) -> bool:
    """An annotation that is not understood accepts anything."""
    kind = get_origin(hint) or hint
    if kind is Union:
        return any(_fits(value, choice) for choice in get_args(hint))
    if kind is Literal:
        return value in get_args(hint)
    if kind in _NUMBERS:
        number, least, _ = _NUMBERS[kind]
        return isinstance(value, number) and value >= least and (kind is float or value < math.inf)  # type: ignore[operator]
    if kind is Sequence and get_args(hint):
        listed = isinstance(value, list | tuple) and len(value) > 0
        return listed and all(_fits(item, get_args(hint)[0]) for item in value)
    if kind in (list, tuple):  # a suite or the command line can give only lists
        return isinstance(value, list | tuple)
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _describe(hint: Any) -> str:
    kind = get_origin(hint) or hint
    if kind is Union:
        return " or ".join(map(_describe, get_args(hint)))
    if kind is Literal:
        return " or ".join(map(repr, get_args(hint)))
    if kind in _NUMBERS:
        return _NUMBERS[kind][2]
    return "None" if kind is type(None) else f"a {kind.__name__}"
