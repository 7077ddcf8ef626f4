"""No adaptation, which every method is measured against."""

from dataclasses import dataclass
from typing import ClassVar

from tipi.methods.method import Method
from tipi.methods.registry import METHODS


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Source(Method):
    """The model as it was trained."""

    name: ClassVar[str] = "source"
