"""Moving the BatchNorm statistics toward a stream's, in one pass.

Each layer is measured after those before it have moved, so it corrects only what they have left.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tipi.core.state import MovingAverage
from tipi.core.statistics import RUNNING
from tipi.methods.step import Step
from tipi.methods.stream.moments import NormLayers
from tipi.methods.stream.settings import StreamOptions
from tipi.tasks.outputs import Prediction


def shares(options: StreamOptions, layers: int, concentration: float) -> list[float]:
    """The deeper a layer, the more its moments say about the classes, and the sooner it stops."""
    limits = [2 * options.concentration_limit * (1 - (n + 0.5) / layers) for n in range(layers)]
    return [options.blend * max(0, 1 - concentration / limit) for limit in limits]


@torch.no_grad()
def align(
    step: Step,
    options: StreamOptions,
    layers: NormLayers,
    target: Tensor,
    shares: Sequence[float],
    *,
    strength: float = 1.0,
    earlier: MovingAverage | None = None,
    weight: float = 1.0,
) -> tuple[Prediction, Tensor]:
    """Return the answers, and the batch's moments. They count by `weight` beside `earlier` ones."""
    targets = target.split(layers.widths, 1)
    averages = earlier.value.split(layers.widths, 1) if earlier and earlier.count else None

    def move(index: int, moments: Tensor) -> None:
        moments = averages[index].lerp(moments, weight) if averages else moments
        # What no single image could explain is removed, whatever the classes.
        gap = layers.squared_distances(moments, targets[index], index)
        content = options.image_drift**2 + layers.between_samples(moments, targets[index], index)
        share = max(shares[index], 1 - float(content / gap) ** 0.5)
        layers.move(index, moments, targets[index], strength * share)

    step.network.state.will_change()
    with layers.measuring(move) as moments:
        return step.run(RUNNING), moments()
