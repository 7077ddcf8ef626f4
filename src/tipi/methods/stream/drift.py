"""Whether a stream has drifted further than its content explains, and whether it has changed."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from tipi.core.state import MovingAverage
from tipi.methods.stream.moments import NormLayers
from tipi.methods.stream.settings import StreamOptions


def allowance(options: StreamOptions, between: Tensor, concentration: float) -> Tensor:
    """By layer, the squared distance from the source that a clean stream may have.

    One scene, with a concentration of 1, is allowed an image's whole distance; k scenes 1/k of it.
    """
    return options.tolerance**2 + concentration * (options.image_drift**2 + between)


@dataclass(frozen=True, kw_only=True)
class DriftEstimate:
    """Averages over the windows since the last abrupt change."""

    samples: int = 0
    moments: MovingAverage = field(default_factory=MovingAverage)
    mix: MovingAverage = field(default_factory=MovingAverage)
    scatter: MovingAverage = field(default_factory=MovingAverage)
    """By layer, a window's squared distance from those before it. It is large between scenes."""

    def add(
        self, options: StreamOptions, layers: NormLayers, moments: Tensor, mix: Tensor, samples: int
    ) -> Self:
        """Take in a window. One that is too far from the others starts a new estimate."""
        earlier, scatter = type(self)(), MovingAverage()
        weight = options.weight(samples, self.samples)
        if self.samples and mix.shape == self.mix.value.shape:  # the classes may be an argument
            gaps = layers.squared_distances(moments, usual := self.moments.value)
            alike = self.concentration(options) + 1 / samples + 1 / self.samples
            allowed = allowance(options, layers.between_samples(moments, usual), alike)
            if _median(gaps / (allowed + 2 * self.scatter.value), gaps) <= 1:
                earlier, scatter = self, self.scatter.add(gaps, weight)
        return type(self)(
            samples=earlier.samples + samples,
            moments=earlier.moments.add(moments, weight),
            mix=earlier.mix.add(mix, weight),
            scatter=scatter,
        )

    def concentration(self, options: StreamOptions) -> float:
        """How often two samples get the same class: 0 if by chance alone, and 1 if always."""
        samples, classes = min(self.samples, options.horizon), len(self.mix.value)
        if min(samples, classes) < 2:
            return 1.0
        same = (float(self.mix.value.square().sum()) - 1 / samples) / (1 - 1 / samples)
        return max(0.0, (same - 1 / classes) / (1 - 1 / classes))

    def judge(
        self, options: StreamOptions, layers: NormLayers, target: Tensor
    ) -> tuple[float, float]:
        """The drift from `target`, and from 0 to 1 how much of a correction that calls for."""
        gaps = layers.squared_distances(self.moments.value, target)
        content = layers.between_samples(self.moments.value, target)
        allowed = allowance(options, content, self.concentration(options) + 1 / self.samples)
        ratio = _median(gaps / allowed, gaps)
        return _median(gaps, gaps) ** 0.5, min(1.0, max(0.0, ratio - 1))


def image_statistics(x: Tensor) -> Tensor:
    """Each sample's level, tint, contrast and sharpness, free of any unit."""
    x = x.float().reshape(len(x), 1, -1) if x.ndim < 3 else x.float().flatten(2)
    levels = x.mean(2)
    whole, contrast, slope = (
        part.square().mean((1, 2)).sqrt().nan_to_num() + 1e-8
        for part in (x, x - levels[..., None], x.diff())
    )
    tint = levels[:, 0] - levels[:, -1]
    return torch.stack([levels.mean(1) / whole, tint / whole, contrast.log(), slope.log()], 1)


def differs(statistics: Tensor, earlier: Tensor) -> bool:
    """By three standard errors, and 5%. A false alarm costs an update, and changes nothing else."""
    variance, mean = torch.var_mean(statistics, 0, correction=0)
    return bool(((mean - earlier).abs() > 3 * (2 * variance / len(statistics)).sqrt() + 0.05).any())


def _median(values: Tensor, gaps: Tensor) -> float:
    """Over the layers that the model calls."""
    return float(values[gaps > 0].median().nan_to_num())
