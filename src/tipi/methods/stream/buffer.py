"""The samples that wait for the next update, and the checks that keep bad inputs out of them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tipi.core.inputs import ModelInputs
from tipi.core.rows import Rows, concatenate, select
from tipi.core.state import input_data

_OVERSHOOT = 16  # pixels in 0..255 are a hundred times too large, and drift rarely comes near this
_PATIENCE = 256  # samples, after which a larger range is the stream's own
_LARGEST = 1e9  # the square of anything much larger overflows
_SENSOR_NOISE = 0.02  # of the range: about 5 grey levels


@dataclass(frozen=True, kw_only=True)
class Buffer:
    rows: dict[str, Rows] = input_data(dict)
    """By "sample/argument": the main input, then the other arguments that have rows."""
    count: int = 0
    """The samples since the last window. A saved state keeps this, so that short jobs add up."""
    previous: Tensor = input_data()
    peak: float = 0.0
    """The last window's largest value, rounded up to a power of two."""
    overshoots: int = 0

    def add(self, inputs: ModelInputs, index: int, skipped: Counter[str]) -> Self:
        """Take one sample of a call, or count why it is not fit to learn from."""
        x = inputs.x[index]
        peak = float(x.abs().max()) if x.is_floating_point() and x.numel() else 0.0
        over = peak > _OVERSHOOT * self.peak > 0
        if peak > _LARGEST or (over and self.overshoots < _PATIENCE):
            skipped["out-of-range input"] += 1
            return replace(self, overshoots=self.overshoots + 1)
        if reason := self._redundancy(x, peak):
            skipped[reason] += 1
            return self
        parts = [x[None].clone(), *(select(p, torch.tensor([index])) for p in inputs.rows[1:])]
        rows = self.rows | {f"{self.count}/{n}": part for n, part in enumerate(parts)}
        return replace(self, rows=rows, count=self.count + 1, previous=parts[0][0])

    def take(self, like: ModelInputs, skipped: Counter[str]) -> tuple[ModelInputs, Self]:
        """The samples as one call, with the arguments that `like` gives to its whole batch."""
        samples = []
        for n in range(self.count):
            keys = (f"{n}/{part}" for part in range(len(self.rows)))
            samples.append([self.rows[key] for key in keys if key in self.rows])
        samples = list(filter(None, samples))
        alike = [sample for sample in samples if _kind(sample) == _kind(samples[-1])]
        skipped["unlike the next inputs"] += len(samples) - len(alike)
        typical = sorted(alike, key=lambda sample: sample[0].numel())[len(alike) // 2]
        parts = [
            concatenate([_resized(sample[n], part) for sample in alike])
            for n, part in enumerate(typical)
        ]
        peak = _rounded_up(float(parts[0].abs().max()))
        return like.with_rows(*parts), replace(self, rows={}, count=0, peak=peak, overshoots=0)

    def _redundancy(self, x: Tensor, peak: float) -> str | None:
        channels = x.flatten(1) if x.ndim > 1 else x.reshape(1, -1)
        if channels.shape[1] > 1 and (channels == channels[:, :1]).all():
            return "blank input"
        if x.shape != self.previous.shape:
            return None
        if x.ndim > 2 and x.is_floating_point():
            noise = _SENSOR_NOISE * _rounded_up(peak)
            same = bool((x - self.previous).square().mean() < noise**2)
        else:
            same = x.equal(self.previous)
        return "repeated input" if same else None


def _rounded_up(peak: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(1, peak)))


def _kind(sample: list[Rows]) -> list[object]:
    return [(part.ndim, part.dtype) if torch.is_tensor(part) else type(part) for part in sample]


def _resized(part: Rows, like: Rows) -> Rows:
    """Crop or tile an image about its middle, or a sequence from its start. Scaling would blur."""
    for axis in range(1, part.ndim) if torch.is_tensor(part) else ():
        if (size := part.shape[axis]) != (wanted := like.shape[axis]):
            start = (size - wanted) // 2 if part.ndim > 3 else 0
            part = part.index_select(
                axis, (start + torch.arange(wanted, device=part.device)) % size
            )
    return part
