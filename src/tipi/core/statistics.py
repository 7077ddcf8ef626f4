"""Which statistics a BatchNorm layer normalises with, and how its running ones move.

The layers stay the user's own, fused activations and all: a hook sets up each one as it is called.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from tipi.common.precision import widened


@dataclass(frozen=True)
class Statistics:
    share: float
    """The batch's part in the mean and variance that normalise; the rest is the running ones'."""
    momentum: float = 0.0
    """How far the pass moves the running statistics toward the batch's."""
    rewrite: Callable[[Any, Tensor], None] | None = None
    """Sets a layer's running statistics, given its input, just before they are used."""
    per_sample: Callable[[Any, Tensor], tuple[Tensor, Tensor]] | None = None
    """Given a layer and its input, the means and variances, (B, C) or (C,), to use instead."""


RUNNING = Statistics(share=0.0)
BATCH = Statistics(share=1.0)
TRACKED = Statistics(share=1.0, momentum=0.1)


class NormHook:
    """A forward pre-hook that makes a layer follow `statistics`."""

    def __init__(self) -> None:
        self.statistics = RUNNING

    def __call__(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.statistics is RUNNING and not layer.training:
            return None
        if not args:
            args, kwargs = tuple(kwargs.values()), {}
        x, *rest = args
        if self.statistics.rewrite:
            self.statistics.rewrite(layer, x)
        momentum = self.statistics.momentum
        # One value per channel has no variance.
        share = self.statistics.share if x.numel() > x.shape[1] else 0.0

        # BatchNorm has a fused kernel for batch statistics. SyncBatchNorm's would wait for peers.
        fused = isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        flags = vars(layer)  # `Module.__setattr__` takes longer than a small layer does
        flags["training"] = fused and share == 1
        if layer.training:
            flags.update(track_running_stats=True, momentum=momentum)
            return args, kwargs
        if momentum:
            _track(layer, x.detach(), momentum)
        if self.statistics.per_sample:
            return (
                _disguise_samples(layer, x, *self.statistics.per_sample(layer, x)),
                *rest,
            ), kwargs
        return (_disguise(layer, x, share) if share else x, *rest), kwargs


def sample_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's mean and variance in each channel. `var_mean` takes several times as long."""
    x = widened(x).unsqueeze(-1).flatten(2)
    means = x.mean(2)
    return means, (x - means[..., None]).square_().mean(2)


def pooled(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """A batch's mean and variance, from those of its samples."""
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


def _moments(x: Tensor, *, correction: int) -> tuple[Tensor, Tensor]:
    mean, variance = pooled(*sample_moments(x))
    values = x.numel() // x.shape[1]
    return mean, variance * (values / (values - correction))


def _track(layer: Any, x: Tensor, momentum: float) -> None:
    lone = len(x) == 1
    mean, variance = _moments(x, correction=0 if lone else 1)
    if lone:  # the variance between samples shows only in the gap to the running mean
        variance += (1 - momentum) * (mean - layer.running_mean).square()
    # Through `.data`, as the fused kernel does: autograd must let a layer be called twice.
    layer.running_mean.data.lerp_(mean, momentum)
    layer.running_var.data.lerp_(variance, momentum)


def _disguise(layer: Any, x: Tensor, share: float) -> Tensor:
    """Standardise `x` as asked, then give it the running statistics, which the layer will undo."""
    eps = getattr(layer, "eps", 1e-5)
    mean = variance = None
    if share < 1:
        mean, variance = _moments(x.detach(), correction=1)
        mean = layer.running_mean.lerp(mean, share)
        variance = layer.running_var.lerp(variance, share)
    scale, shift = (layer.running_var + eps).sqrt(), layer.running_mean.clone()
    return functional.batch_norm(x, mean, variance, scale, shift, training=share == 1, eps=eps)


def _disguise_samples(layer: Any, x: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """As `_disguise`, with a mean and a variance for each sample."""
    eps, channels = getattr(layer, "eps", 1e-5), (..., *[None] * (x.ndim - 2))
    scale = ((layer.running_var + eps) / (variances + eps)).sqrt()
    return torch.addcmul((layer.running_mean - scale * means)[channels], x, scale[channels])


def drift(source: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> float | None:
    """The 2-Wasserstein distance between two sets of running statistics.

    It is in units of each layer's source deviation, averaged over the layers.
    """
    distances = []
    for layer in (name.removesuffix("mean") for name in now if name.endswith("running_mean")):
        mean, variance = f"{layer}mean", f"{layer}var"
        moved = (now[mean] - source[mean]) ** 2 + (
            now[variance] ** 0.5 - source[variance] ** 0.5
        ) ** 2
        distances.append((moved.sum() / source[variance].sum()).sqrt())
    return torch.stack(distances).mean().item() if distances else None
