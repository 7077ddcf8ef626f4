"""What an adapter reports about its stream."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Status:
    samples: int = 0
    """Samples given to the adapter, skipped ones included."""
    batches: int = 0
    """Calls that reached the method."""
    updates: int = 0
    """Steps that changed the weights, T3A's prototypes or the default method's correction."""
    skipped: dict[str, int] = field(default_factory=dict)
    """Samples left out of learning, by reason."""
    drift: float | None = None
    """How far the stream's BatchNorm statistics are from the model's own, in standard deviations.

    None where the model has no such statistics and no source data, or the method does not follow
    them. docs/default.md defines the default method's.
    """
    mode: Literal["learning", "holding"] | None = None
    """What the default method is doing. Other methods never judge their stream, and have None."""
    reason: str | None = None
    """What it is correcting or why it holds, and under any method, what keeps it from learning."""

    def __str__(self) -> str:
        parts = [f"{self.samples} samples", f"{self.updates} updates"]
        parts += [] if self.drift is None else [f"drift {self.drift:.2f}"]
        parts += [f"{count} skipped ({why})" for why, count in self.skipped.items()]
        verdict = ": ".join(filter(None, (self.mode, self.reason)))
        return ", ".join(parts) + (f"; {verdict}" if verdict else "")
