"""Judging a stream without labels: has it drifted, and does it show enough classes?

The survey always runs the source weights, so nothing that was learned can sway the verdict.
"""

import math
from enum import Enum

import torch
from torch import Tensor

from tipi.methods.losses import entropy
from tipi.methods.step import Memory, Step
from tipi.network.blending import SHALLOW, Blending
from tipi.network.outputs import Prediction

# Enough to undo the collapse onto a few classes that a shift causes. Much more would spread one
# class's samples over all of them.
_SHARE = 0.2
_DRIFTED = 0.46  # spreads; clean images lie 0.1 to 0.4 from augmented training images
_ABSURD = 20.0  # deviations
_MANY = 37  # a model with more classes than this needs no more variety
_HYSTERESIS = 0.9
_LEAST_URGENCY = 0.25
_HORIZON, _RUNS_HORIZON = 4, 8  # surveys
_NAMES = ("surveys", "doubt", "distances", "spreads", "class mix", "class mix squares")


class Verdict(Enum):
    """A mode and its reason. Memory holds a verdict's position here."""

    NEW = "holding", "too few samples so far"
    SAME = "holding", "the stream looks like the training data"
    ABSURD = "holding", "the inputs are far out of the model's range; check their scaling"
    NARROW = "fallen back", "the predictions cover too few classes to learn from"
    VARIED = "learning", "the stream covers enough classes, and may have drifted"
    FAILED = "fallen back", "the model failed on the held samples; see the warning"


def verdict(memory: Memory) -> Verdict:
    return list(Verdict)[int(memory.get("verdict", 0))]


def record(memory: Memory, found: Verdict) -> None:
    memory["verdict"] = torch.tensor(list(Verdict).index(found))


def drift(memory: Memory) -> float | None:
    """The distance from the source's statistics, in their deviations, averaged over the layers."""
    distances = memory.get("distances")
    return None if distances is None or not len(distances) else distances.sqrt().mean().item()


def forget(memory: Memory) -> None:
    for name in _NAMES:
        memory.pop(name, None)


def survey(step: Step, variety: float) -> Verdict:
    """Look at one more window, and record the verdict on the recent ones."""
    memory, network = step.memory, step.network
    source = memory["source moments"]
    blending = Blending(network, source, source, momentum=1.0, share=_SHARE)
    with network.untouched():
        network.restore(step.origin)
        prediction = step.run(blending.statistics)
    if entropy(prediction).isfinite().all() and (blending.distances[:1] < _ABSURD).all():
        found = _judge(memory, blending, prediction, variety)
    else:
        forget(memory)
        found = Verdict.ABSURD
    record(memory, found)
    return found


def urgency(memory: Memory) -> Tensor | float:
    """From 0 to 1. Where there are no statistics to compare, doubt is the only sign of drift."""
    return 1.0 if len(memory["distances"]) else memory["doubt"].clamp(_LEAST_URGENCY, 1)


def doubts(prediction: Prediction) -> Tensor:
    """Each sample's entropy, in units of EATA's margin between reliable samples and the rest."""
    if prediction.reader.task == "regression":
        return entropy(prediction)
    return entropy(prediction) / (0.4 * math.log(prediction.log_probabilities.shape[1]))


def class_mixes(prediction: Prediction, *, hard: bool = False) -> Tensor:
    """Each sample's distribution over the classes, of shape (B, C). Regression has one class.

    A hard one counts only the likeliest class, so that doubt about one scene is no variety.
    """
    if prediction.reader.task == "regression":
        return prediction.scores.new_ones(len(prediction.scores), 1)
    p = prediction.probabilities
    if hard:
        p = torch.zeros_like(p).scatter_(1, p.argmax(1, keepdim=True), 1.0)
    if prediction.reader.task == "multilabel" and p.shape[2] > 1:
        p = p[:, 0]
    p = p.reshape(*p.shape[:2], -1).mean(2) + 1e-12
    return p / p.sum(1, keepdim=True)


def _judge(memory: Memory, blending: Blending, prediction: Prediction, variety: float) -> Verdict:
    mixes = class_mixes(prediction, hard=True)
    samples, classes = mixes.shape
    memory["surveys"] = (memory.get("surveys", torch.tensor(0)) + 1).clamp_max(_HORIZON)
    _average(memory, "doubt", doubts(prediction).mean())
    coincidence = _coincidence(memory, mixes)

    # A window's moments are off by a standard error, which is no drift.
    spreads = blending.spreads.square()
    distances = (blending.distances.square() - spreads / samples).relu()
    distances = _average(memory, "distances", distances)
    ratios = (distances / (_average(memory, "spreads", spreads) + 1e-8)).sqrt()
    if len(ratios) and ratios.mean() <= _DRIFTED:
        return Verdict.SAME
    if len(ratios):  # a shift that reaches the deep layers hides classes, and leaves less to lose
        variety /= float(ratios[int(SHALLOW * len(ratios)) :].mean().clamp(1, 2)) ** 2
    needed = 1 + variety * (min(classes, _MANY) - 1)
    needed *= _HYSTERESIS if verdict(memory) is Verdict.VARIED else 1
    varied = classes > 1 and (not variety or coincidence * needed <= 1)
    return Verdict.VARIED if varied else Verdict.NARROW


def _coincidence(memory: Memory, mixes: Tensor) -> Tensor:
    """The chance that two samples get the same class, which is one over the number of classes."""
    mix, samples = mixes.mean(0), len(mixes)
    # Pairs of a sample with itself are left out: their sum, and their share of all pairs.
    alone = torch.stack([mixes.square().sum(), mixes.new_tensor(samples)]) / samples**2
    runs: Tensor = memory.get("runs", mix.new_zeros(()))
    if "class mix" in memory:
        # In a sorted stream, samples agree more within a window than between windows. That is
        # remembered across changes, because the samples of one hard class can pass for a variety.
        within = (mix.square().sum() - alone[0]) / (1 - alone[1])
        memory["runs"] = runs = runs.lerp(within - mix @ memory["class mix"], 1 / _RUNS_HORIZON)
    own, share = _average(memory, "class mix squares", alone, power=2)
    pairs: Tensor = (_average(memory, "class mix", mix).square().sum() - own) / (1 - share)
    return pairs + runs.relu()


def _average(memory: Memory, name: str, value: Tensor, power: int = 1) -> Tensor:
    """A plain mean of the surveys at first, and then a moving one."""
    weight = 1 / int(memory["surveys"])
    kept = (1 - weight) ** power * memory.get(name, 0.0)
    memory[name] = (kept + weight**power * value).nan_to_num()
    return memory[name]
