"""Moving each BatchNorm layer's statistics from the source's toward a stream's, within one pass.

A layer is measured after the layers before it have moved, so it corrects only what they left.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tipi.core.network import Network
from tipi.core.statistics import Statistics, pooled, sample_moments

_DEEP = 19  # layers
_SHALLOW = 0.6  # of the layers. The deeper ones carry the class more than the appearance.
_ONE_CLASS = 1.2  # how far one class can lie from the source, in spreads,
_ONE_SCENE = 0.45  # and one scene, whose frames have no spread, in the stream's deviations


class Blending:
    """One pass's work. Moments are (2, channels): the means and variances of all layers.

    Every layer moves by `share` of the way. A shallow one moves further if it must, to remove what
    no single class or scene could explain. A `trial` pass answers nobody, so it need not spare a
    scene: its frames will still be given one class. With `spare_deep`, the deep layers stay.
    """

    def __init__(
        self,
        network: Network,
        source: Tensor,
        tracked: Tensor,
        *,
        momentum: float,
        share: float,
        trial: bool = False,
        spare_deep: bool = False,
    ) -> None:
        self.tracked = tracked.clone()
        """The stream's moments, which the pass moves toward its batch's by `momentum`."""
        layers = network.state.statistics_layers
        self.distances = source.new_zeros(len(layers))
        """From the source's moments to the tracked ones, by layer, in the source's deviations."""
        self.spreads = source.new_zeros(len(layers))
        """How far one sample's moments lie from the batch's, in the same unit."""
        widths = [len(layer.running_mean) for layer in layers]
        parts = zip(source.split(widths, 1), self.tracked.split(widths, 1), strict=True)
        self._layers = dict(zip(layers, enumerate(parts), strict=True))
        self._momentum, self._trial, self._calls = momentum, trial, 0
        self._moving = round(_SHALLOW * len(layers)) if spare_deep else math.inf
        # The layers' moves compound, so a few layers must each move further than many.
        stands_for = min(max(_DEEP / max(1, len(layers)), 1), 3 if trial else 2)
        self._share = 1 - (1 - share) ** stands_for

    @property
    def statistics(self) -> Statistics:
        return Statistics(share=0.0, rewrite=self._rewrite)

    @torch.no_grad()
    def _rewrite(self, layer: Any, x: Tensor) -> None:
        index, (source, tracked) = self._layers[layer]
        means, variances = sample_moments(x.to(source.dtype))
        tracked.lerp_(torch.stack(pooled(means, variances)), self._momentum)

        # A channel counts for as much as the layer lets through, so that dead ones count for none.
        weight = getattr(layer, "weight", None)
        gain = torch.ones_like(source[0]) if weight is None else weight.square() + 1e-12
        unit = gain / gain.sum() / (source[1] + getattr(layer, "eps", 1e-5))
        deviation = source[1].sqrt()
        shift, stretch = tracked[0] - source[0], tracked[1].sqrt() - deviation
        samples = torch.stack([means, variances.sqrt()])
        scatter = (samples - samples.mean(1, keepdim=True)).square().mean(1).sum(0)
        self.distances[index] = distance = (unit @ (shift.square() + stretch.square())).sqrt()
        self.spreads[index] = spread = (unit @ scatter).sqrt()

        share: Tensor | float = self._share if self._calls < self._moving else 0.0
        if self._calls < _SHALLOW * len(self._layers):
            scale: Tensor | float = 1.0  # with no extent, a scene has only its noise to normalise
            if x[0, 0].numel() > 1:
                scale = 0.1 if self._trial else (unit @ tracked[1]).sqrt().clamp(0.1, 1)
            explained = (_ONE_CLASS * spread).clamp_min(_ONE_SCENE * scale)
            share = (1 - explained / distance).clamp_min(share)
        self._calls += 1
        # Through `.data`, as the fused kernel does: autograd must let a layer be called twice.
        layer.running_mean.data.copy_(source[0] + share * shift)
        grown = share * stretch * (2 * deviation + share * stretch)
        layer.running_var.data.copy_((source[1] + grown).clamp_min(0))
