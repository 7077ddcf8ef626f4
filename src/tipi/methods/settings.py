"""Checking a settings dataclass against its own annotations."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tipi.common.errors import TipiError


def check_settings(settings: Any) -> None:
    """Whole numbers are counts, so at least 1. Other numbers are finite and at least 0."""
    hints = get_type_hints(type(settings))
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if not _fits(value, hints[field.name]):
            wanted = _describe(hints[field.name])
            raise TipiError(f"{settings.name}'s {field.name} must be {wanted}, not {value!r}")


def _fits(value: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind in (Union, UnionType):
        return any(_fits(value, choice) for choice in get_args(hint))
    if kind is Literal:
        return value in get_args(hint)
    if kind is int:
        return isinstance(value, Integral) and int(value) >= 1
    if kind is float:
        return isinstance(value, Real) and 0 <= float(value) < math.inf
    if kind is Sequence:
        listed = isinstance(value, list | tuple) and len(value) > 0
        return listed and all(_fits(item, get_args(hint)[0]) for item in value)
    return kind is Any or isinstance(value, kind)


def _describe(hint: Any) -> str:
    kind = get_origin(hint) or hint
    if kind in (Union, UnionType):
        return " or ".join(map(_describe, get_args(hint)))
    if kind is Literal:
        return " or ".join(map(repr, get_args(hint)))
    words = {int: "a whole number from 1", float: "a number from 0", type(None): "None"}
    return words.get(kind, f"a {kind.__name__}")
