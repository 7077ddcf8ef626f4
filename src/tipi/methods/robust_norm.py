"""RoTTA's robust BatchNorm: move the statistics toward the batch's, then normalise with them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from tipi.core.statistics import pooled, sample_moments


class RobustNorm:
    """Stands in for the layers' running statistics, which it leaves alone.

    `moments` has a row of means and a row of variances, as `ModelState.moments` gives them.
    After a pass, the attribute of that name holds the moved ones.
    """

    def __init__(self, layers: Sequence[Any], moments: Tensor, momentum: float) -> None:
        self.moments, self._momentum = moments.clone(), momentum
        sizes = [len(layer.running_mean) for layer in layers]
        # Both are kept, so that a checkpointed model's second pass repeats its first.
        self._before = dict(zip(layers, moments.split(sizes, 1), strict=True))
        self._after = dict(zip(layers, self.moments.split(sizes, 1), strict=True))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one pass under the running statistics, and its backward pass."""
        with ExitStack() as hooks:
            for layer in self._before:
                hooks.enter_context(layer.register_forward_pre_hook(self._hook, with_kwargs=True))
            yield

    def _hook(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not args:
            args, kwargs = tuple(kwargs.values()), {}
        x, *rest = args
        # Unlike `Statistics.share`, the variance is biased, and the gradient passes through both.
        moments = self._before[layer].lerp(torch.stack(pooled(*sample_moments(x))), self._momentum)
        self._after[layer].copy_(moments.detach())
        # Standardise, then add the layer's own statistics, which it will undo.
        eps, shape = getattr(layer, "eps", 1e-5), (-1, *[1] * (x.ndim - 2))
        scale = ((layer.running_var + eps) / (moments[1] + eps)).sqrt()
        shift = layer.running_mean - moments[0] * scale
        return (shift.view(shape).addcmul(x, scale.view(shape)).to(x.dtype), *rest), kwargs
