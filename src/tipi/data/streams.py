"""The orders in which a benchmark shows images to a method. All are pure and seeded.

A stream is a list of phases. A phase shows every image once under each of its shifts, unless it
is given a class mix or a length.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tipi.data.class_mix import ClassMix, draw
from tipi.data.dataset import Indices

Schedule = Literal["reset", "continual", "gradual", "mixed", "clean"]
Order = Literal["shuffled", "sorted", "dirichlet", "burst"]

NONE = "none"
"""In a list of corruptions, the images as they are."""


class Shift(NamedTuple):
    """A corruption at a severity. `Shift()` is the images as they are."""

    corruption: str | None = None
    severity: int = 0

    def __str__(self) -> str:
        return f"{self.corruption}-{self.severity}" if self.corruption else NONE


Phases = tuple[tuple[Shift, ...], ...]


def streams(
    schedule: Schedule, corruptions: Sequence[str], severities: Sequence[int]
) -> list[Phases]:
    """The streams that a schedule makes. A method starts afresh on each."""
    if schedule == "clean" or not corruptions:
        return [((Shift(),),)]
    if schedule == "gradual":
        severities = [*range(1, max(severities)), *range(max(severities), 0, -1)]
    shifts = tuple(
        Shift() if name == NONE else Shift(name, severity)
        for name in corruptions
        for severity in (severities[:1] if name == NONE else severities)
    )
    if schedule == "reset":
        return [((shift,),) for shift in shifts]
    if schedule == "mixed":
        return [(shifts,)]
    return [tuple((shift,) for shift in shifts)]


def arrange(
    labels: Indices, order: Order, rng: np.random.Generator, concentration: float | None = None
) -> Indices:
    """A permutation of the positions in `labels`.

    `dirichlet` follows Gong et al. 2022 (NOTE): each class is dealt over time slots in shares
    drawn from Dir(concentration), and a slot shows its classes one after another. The smaller the
    concentration, the longer the runs of one class.

    `burst` shows the rarest class in one run, after two thirds of the others.
    """
    shuffled = rng.permutation(len(labels))
    if order == "shuffled":
        return shuffled
    classes, members = np.unique(labels[shuffled], return_inverse=True)
    if order == "burst":
        rare = members == np.bincount(members).argmin()
        return np.insert(shuffled[~rare], (~rare).sum() * 2 // 3, shuffled[rare])
    slots = np.zeros(len(labels), np.int64)
    count = 1 if order == "sorted" else min(len(classes), 100)
    if order == "dirichlet":
        for index, shares in enumerate(rng.dirichlet(np.full(count, concentration), len(classes))):
            chosen = members == index
            slots[chosen] = rng.choice(count, chosen.sum(), p=shares)
    turns = np.stack([rng.permutation(len(classes)) for _ in range(count)])
    return shuffled[np.lexsort((turns[slots, members], slots))]


def play(
    phases: Phases,
    labels: dict[Shift, Indices],
    *,
    order: Order = "shuffled",
    concentration: float | None = None,
    passes: int = 1,
    mix: ClassMix | None = None,
    length: int | None = None,
    frames: int = 1,
    seed: int = 0,
) -> tuple[Indices, Indices]:
    """For each moment of a stream, the shift (as a position in `labels`) and the image to show.

    Each image lasts for `frames` moments, and a phase has `length` of them for each of its shifts.
    """
    rng = np.random.default_rng(seed)
    numbers = {shift: number for number, shift in enumerate(labels)}
    shifts, images = [], []
    for phase in phases * passes:
        rows = {s: draw(labels[s], rng, mix, length and length // frames) for s in phase}
        shown = np.concatenate([labels[s][rows[s]] for s in phase])
        moments = arrange(shown, order, rng, concentration).repeat(frames)
        shifts.append(np.concatenate([np.full(len(rows[s]), numbers[s]) for s in phase])[moments])
        images.append(np.concatenate([rows[s] for s in phase])[moments])
    return np.concatenate(shifts), np.concatenate(images)
