"""Counting the classes that a stream shows, by the chance that two samples get the same one."""

import math

import torch
from torch import Tensor

from tipi.methods.step import Memory
from tipi.methods.stream.averages import average, next_weight
from tipi.tasks.outputs import Prediction

# Many classes count for fewer, up to a limit. Without statistics to move, a survey spreads nothing.
_MANY, _MANY_UNMOVED = 1650, 210
_MANY_IN_RUNS = 40
_HORIZON, _LONG_HORIZON = 12, 32  # surveys
_RUNS_HORIZON = 8  # windows
_RUNS_SLACK = 1.2
_MOVED_ON = 0.15  # how much less a window agrees with the past, once it has other classes
_CAUTION, _ERROR = 0.4, 0.4  # of the cover, after one survey
_AT_STAKE = 2.0  # more caution where all the answers were alike, and so may all be right
_SETTLED = 0.1  # the caution that is left after three surveys, or up to nine
_GRACE = 0.1  # of the cover, after a full horizon of surveys
_IN_TURN, _WIDER = 0.8, 1.5  # the long run's cover, alone and over the present one
_RECENT = ("counts", "class mix", "class mix squares", "answer mix")
_LASTING = ("long counts", "long mix", "unanimity")


def doubt(prediction: Prediction) -> Tensor:
    """The entropy, in units of EATA's margin between reliable samples and the rest."""
    return prediction.entropy() / (0.4 * prediction.max_entropy())


def forget(memory: Memory) -> None:
    """All but the runs, because the samples of one hard class can pass for a variety."""
    for name in (*_RECENT, *_LASTING):
        memory.pop(name, None)


def recount(memory: Memory) -> None:
    """Start the count afresh, within a stream that has only changed its classes."""
    for name in _RECENT:
        memory.pop(name, None)


def forget_answers(memory: Memory) -> None:
    """Another model's answers would pass for a run of other classes."""
    memory.pop("answer mix", None)


def count(memory: Memory, surveyed: Prediction, answered: Tensor) -> None:
    """Add a window: the survey's predictions, and the classes that it was answered with."""
    votes = _votes(surveyed.scores.shape[1]) if surveyed.task.exclusive else 1
    mixes = surveyed.class_mix(votes=votes)
    samples, classes = mixes.shape
    average(memory, "long mix", mixes.mean(0), next_weight(memory, "long counts", _LONG_HORIZON))
    past = memory.get("class mix")
    if past is not None and votes * (_pairs(memory) - past @ mixes.mean(0)) > _MOVED_ON:
        recount(memory)
    weight = next_weight(memory, "counts", _HORIZON)
    average(memory, "class mix", mixes.mean(0), weight)
    if weight < 1:  # the first window was answered before the model was last reset
        answer_mix = answered.bincount(minlength=classes).to(mixes) / samples
        average(memory, "answer mix", answer_mix, weight / (1 - weight))
    # Pairs of a sample with itself must be left out: their sum, and their share of all pairs.
    alone = torch.stack([mixes.square().sum(), mixes.new_tensor(samples)]) * (weight / samples) ** 2
    memory["class mix squares"] = (1 - weight) ** 2 * memory.get("class mix squares", 0.0) + alone


def note_answers(memory: Memory, answered: Tensor) -> None:
    """When a stream is sorted, or narrows, a window agrees with itself more than with the past."""
    samples, zero = len(answered), memory["source weights"].new_zeros(())
    within = ((answered[:, None] == answered).sum() - samples).to(zero) / (samples * (samples - 1))
    memory["unanimity"] = within.maximum(memory.get("unanimity", zero))
    if "answer mix" in memory:
        excess = within - _RUNS_SLACK * memory["answer mix"][answered].mean()
        memory["runs"] = memory.get("runs", zero).lerp(excess, 1 / _RUNS_HORIZON).relu()


def cover(memory: Memory, variety: float) -> float:
    """The number of classes seen over the number needed, so that 1 is enough."""
    classes = len(memory["class mix"])
    if classes == 1 or not variety:
        return 0.0 if classes == 1 else math.inf
    needed, pairs = _needed(memory, variety), _pairs(memory)
    in_runs = min(needed, _MANY_IN_RUNS) * (pairs + memory.get("runs", 0.0))
    return float(1 / torch.maximum(needed * pairs, in_runs))


def take_turns(memory: Memory, variety: float) -> bool:
    """Whether most classes have come by in the long run, though few do at a time."""
    long_cover = float(1 / memory["long mix"].square().sum()) / _needed(memory, variety)
    return long_cover > max(_IN_TURN, _WIDER * cover(memory, variety))


def cautious_cover(memory: Memory, variety: float) -> float:
    """Less than the cover while it rests on few surveys, which may have been lucky."""
    return cover(memory, variety) / (1 + _caution(memory))


def enough(memory: Memory) -> float:
    """The cover to reach. Where first choices are counted, a little less will do in time."""
    if _votes(len(memory["class mix"])) > 1:
        return 1.0
    return 1 - _GRACE * int(memory["counts"]) / _HORIZON


def is_close(memory: Memory, variety: float) -> bool:
    """Whether more surveys might well put the cover on the other side of 1."""
    counts = int(memory["counts"])
    near = abs(cover(memory, variety) - 1) < _ERROR / math.sqrt(counts)
    return counts < _HORIZON if near else _caution(memory) > _SETTLED


def _votes(classes: int) -> int:
    """Among many classes, first choices meet too seldom to be counted: 3 of 100, 10 of 1,000."""
    return max(1, round(math.sqrt(classes / 10)))


def _caution(memory: Memory) -> float:
    at_stake = _AT_STAKE * float(memory.get("unanimity", 0)) ** 6
    return (_CAUTION + at_stake) / math.pow(memory["counts"], 1.5)


def _needed(memory: Memory, variety: float) -> float:
    many = _MANY if memory["source moments"].numel() else _MANY_UNMOVED
    return 1 + variety * (1 / (1 / len(memory["class mix"]) + 1 / many) - 1)


def _pairs(memory: Memory) -> Tensor:
    """The chance that two surveyed samples got the same class."""
    own, share = memory["class mix squares"].unbind()
    return torch.relu((memory["class mix"].square().sum() - own) / (1 - share))
