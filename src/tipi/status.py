"""What an adapter reports about its stream."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Status:
    samples: int = 0
    """Samples given to the adapter, skipped ones included."""
    batches: int = 0
    """Calls that reached the method."""
    updates: int = 0
    """Optimiser steps, or changes to T3A's supports."""
    skipped: dict[str, int] = field(default_factory=dict)
    """Samples left out of learning, by reason."""
    drift: float | None = None
    """How far the stream's BatchNorm statistics are from the model's own, in standard deviations.

    None where the model has no such statistics, or the method does not follow them.
    """
