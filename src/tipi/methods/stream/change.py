"""Noticing an abrupt change in how the inputs look, without a pass through the model."""

import torch
from torch import Tensor

from tipi.methods.step import Memory
from tipi.methods.stream.averages import next_weight

_ALARM = 80.0  # squared standard errors, between a window's median look and the usual one
_SLACK = 0.05  # a change of 5% is never abrupt, however alike the samples are
_HORIZON = 8  # windows


def changed(memory: Memory, x: Tensor) -> bool:
    """Whether the window `x` is unlike those since the last change, which it then joins."""
    looks = _looks(x).to(memory["source weights"].dtype)
    seen = int(memory.get("looks seen", 0))
    if seen:
        mean, covariance = memory["looks mean"], memory["looks covariance"]
        gap = looks.quantile(0.5, 0, interpolation="lower") - mean
        slack = torch.full_like(mean, _SLACK**2).diag()
        # One window knows little of the covariance, so the first comparisons are lenient.
        if len(x) * gap @ torch.linalg.solve(covariance + slack, gap) > _ALARM * (1 + 1 / seen):
            del memory["looks seen"]  # this window may straddle the change
            return True
    else:
        mean, covariance = looks.mean(0), looks.T.cov()
    weight, gaps = next_weight(memory, "looks seen", _HORIZON), looks - mean
    memory["looks mean"] = mean.lerp(looks.mean(0), weight)
    memory["looks covariance"] = covariance.lerp(gaps.T @ gaps / len(x), weight)
    return False


def _looks(x: Tensor) -> Tensor:
    """Each sample's level, contrast, tint, sharpness, edginess and grain, free of any unit."""
    x = x if x.is_floating_point() else x.float()
    x = x.reshape(len(x), 1, -1) if x.ndim < 3 else x
    levels = x.flatten(2).mean(2)
    contrast = _size(x.flatten(2) - levels[..., None])
    whole = (contrast.square() + _size(levels).square()).sqrt()
    slope = x.diff()
    sizes = [contrast, _size(slope), _size(slope, 1), _size(slope.diff())]
    tint = levels[:, 0] - levels[:, -1]
    return torch.stack([levels.mean(1) / whole, tint / whole, *(s.log() for s in sizes)], 1)


def _size(x: Tensor, order: int = 2) -> Tensor:
    rows = x.flatten(1)
    size: Tensor = torch.linalg.vector_norm(rows, order, 1) / max(1, rows.shape[1]) ** (1 / order)
    return size + 1e-8
