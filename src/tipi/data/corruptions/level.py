"""Which constants a corruption uses."""

from collections.abc import Sequence
from dataclasses import dataclass

SEVERITIES = (1, 2, 3, 4, 5)
LARGE_FROM = 85  # the geometric mean of 32 and 224


@dataclass(frozen=True)
class Level:
    severity: int
    side: int
    """The image's shorter side, in pixels."""

    @property
    def large(self) -> bool:
        return self.side >= LARGE_FROM

    def pick[T](self, *, cifar: Sequence[T], imagenet: Sequence[T]) -> T:
        return (imagenet if self.large else cifar)[self.severity - 1]
