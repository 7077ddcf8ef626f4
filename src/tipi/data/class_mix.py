"""Streams whose classes are few or uneven, drawn from a data set whose classes need not be."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tipi.data.dataset import Indices


@dataclass(frozen=True)
class ClassMix:
    shares: tuple[float, ...]
    """The share of each class, in proportion. The other classes are left out."""
    turn: int = 0
    """The classes stand in a ring, in one fixed random order. This is the first one's place."""

    def classes(self, labels: Indices) -> Indices:
        # NumPy promises never to change what RandomState draws.
        ring = np.random.RandomState(0).permutation(np.unique(labels))
        return np.roll(ring, -self.turn)[: len(self.shares)]


def long_tail(classes: int, imbalance: float) -> tuple[float, ...]:
    """Shares that fall exponentially, the last `imbalance` times as rare (Cui et al. 2019)."""
    return tuple(np.geomspace(1, 1 / imbalance, classes).round(9).tolist())


def draw(labels: Indices, rng: Generator, mix: ClassMix | None, length: int | None) -> Indices:
    """The positions of `length` images. One is shown twice only when its class has run out.

    By default there are as many as the mix allows without that.
    """
    if mix is None:
        rows = np.arange(len(labels))
        return rows if length is None else np.resize(rng.permutation(rows), length)
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in mix.classes(labels)]
    shares = np.divide(mix.shares, sum(mix.shares))
    length = length or round(min(list(map(len, members)) / shares))
    counts = np.diff(np.rint(length * shares.cumsum()).astype(int), prepend=0)
    return np.concatenate([np.resize(*each) for each in zip(members, counts, strict=True)])
