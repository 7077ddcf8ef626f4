"""Measuring what enters each norm layer, and how far that lies from the training data.

Moments are (3, channels), with all layers side by side: the mean, the mean square, and the mean
square of each sample's own mean. They are in units of the source's BatchNorm statistics, where a
layer has those. All three are plain averages, so a mix of streams has that mix of their moments.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tipi.core.layers import is_norm
from tipi.core.network import Network
from tipi.core.statistics import sample_moments

_FLOOR = 1e-3  # added to a variance, so that a dead channel is not infinitely far from itself


class NormLayers:
    """A model's BatchNorm layers, or if it has none, its other norm layers."""

    def __init__(self, network: Network, origin: Mapping[str, Tensor]) -> None:
        self.layers: list[Any] = []
        means, variances, weights = [], [], []
        tracked = set(network.state.statistics_layers)
        tensors = (*network.model.named_parameters(), *network.model.named_buffers())
        source: dict[Any, Tensor] = {tensor: origin.get(name, tensor) for name, tensor in tensors}
        for layer in network.model.modules():
            weight = getattr(layer, "weight", None)
            if layer in tracked:
                mean, variance = source[layer.running_mean], source[layer.running_var]
            elif not tracked and is_norm(layer) and torch.is_tensor(weight) and weight.ndim == 1:
                mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
            else:
                continue
            # A channel counts for as much as the layer lets through, so dead ones count for none.
            gain = source.get(weight, torch.ones_like(mean)).detach().square() + 1e-12
            self.layers.append(layer)
            means.append(mean)
            variances.append(variance)
            weights.append(gain / gain.sum())
        self.widths = [len(mean) for mean in means]
        self._mean, self._variance, self._weight = map(
            network.state.vector, (means, variances, weights)
        )
        self._unit = (self._variance + 1e-5).sqrt()
        self._channels_first = bool(tracked)
        zeros = torch.zeros_like(self._mean)
        self.running = torch.stack([zeros, self._variance / self._unit.square(), zeros])
        """The moments that the source's BatchNorm statistics stand for."""

    @contextmanager
    def measuring(
        self, act: Callable[[int, Tensor], None] | None = None
    ) -> Iterator[Callable[[], Tensor]]:
        """Yield a function for the moments of the pass made inside. `act` gets each layer's."""
        found = list(self.running.split(self.widths, 1))
        scales = torch.stack([self._mean, self._unit]).split(self.widths, 1)

        def measure(index: int, layer: Any, args: Any, kwargs: Any) -> None:
            x, (mean, unit) = (*args, *kwargs.values())[0], scales[index]
            first = self._channels_first or (x.ndim > 3 and x.shape[1] == len(mean))
            if not first and x.shape[-1] == len(mean):
                x = x.movedim(-1, min(1, x.ndim - 1))
            if x.shape[1:2] != mean.shape:
                return
            means, variances = sample_moments(x)
            means = (means - mean) / unit
            rows = [means, means.square() + variances / unit.square(), means.square()]
            found[index] = torch.stack(rows).mean(1)
            if act:
                act(index, found[index])

        with ExitStack() as hooks:
            for index, layer in enumerate(self.layers):
                hook = partial(measure, index)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield lambda: torch.cat([self.running[:, :0], *found], 1)

    def squared_distances(
        self, moments: Tensor, target: Tensor, index: int | None = None
    ) -> Tensor:
        """By layer, or of one: the shift of the mean in deviations, with the log of their ratio."""
        shift = (moments[0] - target[0]) / _deviation(target)
        stretch = (_deviation(moments) / _deviation(target)).log()
        return self._average(shift.square() + stretch.square(), index)

    def between_samples(self, moments: Tensor, target: Tensor, index: int | None = None) -> Tensor:
        """In the same unit, how far one sample's mean lies from the mean of all."""
        variance = (moments[2] - moments[0].square()).relu()
        return self._average(variance / _deviation(target).square(), index)

    def move(self, index: int, moments: Tensor, target: Tensor, share: float) -> None:
        """Set one layer's statistics so that `moments` move by `share` of the way to `target`."""
        mean, variance, unit = (
            each.split(self.widths)[index] for each in (self._mean, self._variance, self._unit)
        )
        stretch = 1 + share * (_deviation(moments) / _deviation(target) - 1)
        centre = target[0].lerp(moments[0], share) - target[0] * stretch
        self.layers[index].running_mean.copy_(mean + unit * centre)
        self.layers[index].running_var.copy_(variance * stretch.square())

    def _average(self, values: Tensor, index: int | None) -> Tensor:
        """Over the channels of each layer, or of the one that `values` are of."""
        if index is not None:
            return torch.matmul(self._weight.split(self.widths)[index], values)
        sums = [part.sum(0, keepdim=True) for part in (self._weight * values).split(self.widths)]
        return torch.cat([values[:0], *sums])


def _deviation(moments: Tensor) -> Tensor:
    return torch.sqrt((moments[1] - moments[0].square()).relu() + _FLOOR)
