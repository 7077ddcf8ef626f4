"""Counting the classes that a stream shows, by the chance that two samples get the same one."""

import math

import torch
from torch import Tensor

from tipi.methods.step import Memory
from tipi.methods.stream.averages import average, next_weight
from tipi.network.outputs import Prediction

_MANY = 50  # a model with more classes than this needs no more variety
_FEW, _HORIZON = 3, 12  # surveys
_RUNS_HORIZON = 8  # windows
_RUNS_SLACK = 1.2
_MOVED_ON = 0.15  # how much less a window agrees with the past, once it has other classes
_CAUTION, _ERROR = 0.4, 0.4  # of the cover, after one survey
_NAMES = ("counts", "class mix", "class mix squares", "answer mix")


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


def forget(memory: Memory) -> None:
    """All but the runs, because the samples of one hard class can pass for a variety."""
    for name in _NAMES:
        memory.pop(name, None)


def count(memory: Memory, surveyed: Prediction, answered: Tensor) -> None:
    """Add a window: the survey's predictions, and the classes that it was answered with."""
    mixes = class_mixes(surveyed, hard=True)
    samples, classes = mixes.shape
    if "class mix" in memory and _pairs(memory) - memory["class mix"] @ mixes.mean(0) > _MOVED_ON:
        forget(memory)
    weight = next_weight(memory, "counts", _HORIZON)
    average(memory, "class mix", mixes.mean(0), weight)
    if weight < 1:  # the first window was answered before the model was last reset
        answer_mix = answered.bincount(minlength=classes).to(mixes) / samples
        average(memory, "answer mix", answer_mix, weight / (1 - weight))
    # Pairs of a sample with itself must be left out: their sum, and their share of all pairs.
    alone = torch.stack([mixes.square().sum(), mixes.new_tensor(samples)]) * (weight / samples) ** 2
    memory["class mix squares"] = (1 - weight) ** 2 * memory.get("class mix squares", 0.0) + alone


def note_runs(memory: Memory, answered: Tensor) -> None:
    """When a stream is sorted, or narrows, a window agrees with itself more than with the past."""
    if "answer mix" in memory:
        mix, samples = memory["answer mix"], len(answered)
        within = ((answered[:, None] == answered).sum() - samples) / (samples * (samples - 1))
        excess = within.to(mix) - _RUNS_SLACK * mix[answered].mean()
        runs = memory.get("runs", mix.new_zeros(()))
        memory["runs"] = runs.lerp(excess, 1 / _RUNS_HORIZON).relu()


def cover(memory: Memory, variety: float) -> float:
    """The number of classes seen over the number needed, so that 1 is enough."""
    classes = len(memory["class mix"])
    if classes == 1 or not variety:
        return 0.0 if classes == 1 else math.inf
    seen = float(1 / (_pairs(memory) + memory.get("runs", 0.0)))
    return seen / (1 + variety * (min(classes, _MANY) - 1))


def cautious_cover(memory: Memory, variety: float) -> float:
    """Less than the cover while it rests on few surveys, which may have been lucky."""
    return cover(memory, variety) / (1 + _CAUTION / math.pow(memory["counts"], 1.5))


def is_close(memory: Memory, variety: float) -> bool:
    """Whether more surveys might well put the cover on the other side of 1."""
    counts = int(memory["counts"])
    near = abs(cover(memory, variety) - 1) < _ERROR / math.sqrt(counts)
    return counts < (_HORIZON if near else _FEW)


def _pairs(memory: Memory) -> Tensor:
    """The chance that two surveyed samples got the same class."""
    own, share = memory["class mix squares"].unbind()
    return ((memory["class mix"].square().sum() - own) / (1 - share)).relu()
