"""What the default method learns from a window: statistics, and one step on TIPI's loss."""

from functools import reduce

import torch
from torch import Tensor

from tipi.methods.losses import divergence, entropy
from tipi.methods.step import Memory, Step
from tipi.methods.stream.survey import class_mixes, doubts
from tipi.network.blending import Blending
from tipi.network.statistics import RUNNING, Statistics

_HORIZON = 7  # windows, for the statistics
_MOST_VALUES = 16 * 3 * 224 * 224  # in one pass that keeps its graph
_RADIUS = 0.008  # in deviations of the input
_TOP_RATE = 0.005
_PULL = 0.01
_NAMES = ("tracked", "tracked moments", "recent mix", "steps", "mean", "square")


def forget(memory: Memory) -> None:
    for name in _NAMES:
        memory.pop(name, None)


@torch.no_grad()
def track(step: Step, share: float) -> bool:
    """Move the statistics alone, and say whether there are any."""
    if step.network.has_statistics:
        blending = _blending(step, share)
        step.run(blending.statistics)
        step.memory["tracked moments"] = blending.tracked
    return step.network.has_statistics


def gradient(step: Step, share: float, entropy_weight: float, invariance_weight: float) -> Tensor:
    """Move the statistics, and return the loss's gradient. Large inputs go a few at a time."""
    parts = torch.arange(len(step.x)).split(max(1, _MOST_VALUES // step.x[0].numel()))
    weights = entropy_weight, invariance_weight
    if len(parts) > 1:
        track(step, share)
        shares = (len(rows) * _gradient(step.rows(rows), RUNNING, *weights) for rows in parts)
        return reduce(torch.add, shares) / len(step.x)
    blending = _blending(step, share)
    total = _gradient(step, blending.statistics, *weights)
    step.memory["tracked moments"] = blending.tracked
    return total


def descend(step: Step, gradient: Tensor, stride: Tensor | float) -> None:
    """A step of Adam that changes the loss by about `stride`, whatever the model's size."""
    memory, zero = step.memory, torch.zeros_like(gradient)
    memory["steps"] = steps = memory.get("steps", gradient.new_zeros(())) + 1
    memory["mean"] = memory.get("mean", zero).lerp(gradient, 0.1)
    memory["square"] = memory.get("square", zero).lerp(gradient.square(), 0.01)
    size = (memory["square"] / (1 - 0.99**steps)).sqrt() + 1e-8
    rate = (stride / size.sum()).clamp_max(_TOP_RATE)
    weights = step.network.weights() - rate * memory["mean"] / (1 - 0.9**steps) / size
    step.network.assign(weights.lerp(memory["source weights"], _PULL))


def _gradient(
    step: Step, statistics: Statistics, entropy_weight: float, invariance_weight: float
) -> Tensor:
    perturbs = invariance_weight > 0 and step.x.is_floating_point()
    x = step.x.detach().requires_grad_(perturbs)
    clean = step.run(statistics, x)
    mixes, weights = class_mixes(clean), (-doubts(clean).detach()).softmax(0)

    # Sharper answers, but not by way of the classes that are common already.
    mix = mixes.detach().mean(0)
    step.memory["recent mix"] = recent = step.memory.get("recent mix", mix).lerp(mix, 0.2)
    crowding = (mixes @ (recent + 0.1 / len(mix)).log()).mean()
    # One backward pass gives the parameters' gradient, and the direction of the perturbation.
    sharpen, *slope = step.gradients(weights @ entropy(clean) + crowding, *[x] * perturbs)
    total = entropy_weight * sharpen
    if perturbs:
        perturbed = step.run(RUNNING, step.x + _RADIUS * step.x.std() * slope[0].sign())
        invariance = weights @ divergence("reverse-kl", perturbed, clean)
        total = total + invariance_weight * step.gradient(invariance)
    return total


def _blending(step: Step, share: float) -> Blending:
    """It tracks a plain mean of the windows at first, and then a moving one."""
    memory, source = step.memory, step.memory["source moments"]
    memory["tracked"] = (memory.get("tracked", torch.tensor(0)) + 1).clamp_max(_HORIZON)
    tracked, momentum = memory.get("tracked moments", source), 1 / int(memory["tracked"])
    return Blending(step.network, source, tracked, momentum=momentum, share=share)
