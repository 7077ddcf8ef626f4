"""What the default method learns from a window: statistics, and one step on TIPI's loss."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tipi.core.optimizers import OptimizerState
from tipi.core.statistics import RUNNING, Statistics
from tipi.methods.step import Step
from tipi.methods.stream.averages import average, next_weight
from tipi.methods.stream.blending import Blending
from tipi.methods.stream.classes import doubt
from tipi.tasks.outputs import Prediction

_HORIZON = 7  # windows, for the statistics
_MOST_VALUES = 16 * 3 * 224 * 224  # in one pass that keeps its graph
_RADIUS = 0.008  # in deviations of the input
_TOP_RATE = 0.005
_PULL = 0.01
_NAMES = ("tracked", "tracked moments", "recent mix", "corrected")


@dataclass(frozen=True)
class Loss:
    """The weights of its terms, which are the method's settings of the same names."""

    entropy_weight: float
    crowding_weight: float
    invariance_weight: float
    selectivity: float


def forget(step: Step) -> None:
    step.optimizer = OptimizerState()
    for name in _NAMES:
        step.memory.pop(name, None)


@torch.no_grad()
def track(step: Step, share: float) -> Prediction:
    """Move the statistics alone, and predict with them."""
    blending = _blending(step, share)
    prediction = step.run(blending.statistics)
    step.memory["tracked moments"] = blending.tracked
    return prediction


def gradient(step: Step, share: float, loss: Loss) -> Tensor:
    """Move the statistics, and return the loss's gradient. Large inputs go a few at a time."""
    parts = torch.arange(len(step.x)).split(max(1, _MOST_VALUES // step.x[0].numel()))
    if len(parts) > 1:
        if step.network.state.has_statistics:
            track(step, share)
        shares = (len(rows) * _gradient(step.rows(rows), RUNNING, loss) for rows in parts)
        return reduce(torch.add, shares) / len(step.x)
    blending = _blending(step, share)
    total = _gradient(step, blending.statistics, loss)
    step.memory["tracked moments"] = blending.tracked
    return total


def descend(step: Step, gradient: Tensor, stride: float) -> None:
    """A step of Adam that changes the loss by about `stride`, whatever the model's size."""
    mean, size, step.optimizer = step.optimizer.adam(gradient, square_weight=0.01)
    rate = (stride / size.sum()).clamp_max(_TOP_RATE)
    weights = step.network.state.weights() - rate * mean / size
    step.network.state.assign(weights.lerp(step.memory["source weights"], _PULL))


def _gradient(step: Step, statistics: Statistics, loss: Loss) -> Tensor:
    perturbs = loss.invariance_weight > 0 and step.x.is_floating_point()
    x = step.x.detach().requires_grad_(perturbs)
    clean = step.run(statistics, x)
    mixes, weights = clean.class_mix(), (-loss.selectivity * doubt(clean).detach()).softmax(0)

    # Sharper answers, but not by way of the classes that are common already.
    recent = average(step.memory, "recent mix", mixes.detach().mean(0), 0.2)
    crowding = loss.crowding_weight * (mixes @ (recent + 0.1 / len(recent)).log()).mean()
    # One backward pass gives the parameters' gradient, and the direction of the perturbation.
    sharpen, *slope = step.gradients(weights @ clean.entropy() + crowding, *[x] * perturbs)
    total = loss.entropy_weight * sharpen
    if perturbs:
        perturbed = step.run(RUNNING, step.x + _RADIUS * step.x.std() * slope[0].sign())
        invariance = weights @ perturbed.divergence("reverse-kl", clean)
        total = total + loss.invariance_weight * step.gradient(invariance)
    return total


def _blending(step: Step, share: float) -> Blending:
    source, momentum = step.memory["source moments"], next_weight(step.memory, "tracked", _HORIZON)
    tracked = step.memory.get("tracked moments", source)
    return Blending(step.network, source, tracked, momentum=momentum, share=share)
