"""Judging a stream without labels: has it drifted, and does it show enough classes?

The survey always runs the source weights, so nothing that was learned can sway the verdict.
"""

from enum import Enum

import torch
from torch import Tensor

from tipi.methods.step import Memory, Step
from tipi.methods.stream import classes
from tipi.methods.stream.averages import average, next_weight
from tipi.methods.stream.blending import Blending
from tipi.methods.stream.chain import is_chain
from tipi.tasks.outputs import Prediction

# Enough to undo the collapse onto a few classes that a shift causes. Much more would spread one
# class's samples over all of them.
_SHARE = 0.3
_DRIFTED = 0.4  # spreads; clean images lie 0.1 to 0.35 from augmented training images
_CLEAR = 0.6  # spreads; under a milder shift, a full change of statistics costs more than it gains
_STRONG = 1.0  # spreads; one class under a mild shift lies up to 0.8 away
_SEVERE = 1.5  # spreads; from here, nearly enough variety earns the full change
_EXTREME = 2.0  # spreads; past this, the survey no longer undoes the collapse
_ABSURD = 20.0  # deviations
_HYSTERESIS = 0.95
_LEAST_COVER = 0.75  # one or two classes under a strong shift reach about this
_LEAST_URGENCY = 0.25
_HORIZON = 4  # surveys
_NAMES = ("surveys", "doubt", "distances", "spreads")


class Verdict(Enum):
    """A mode and its reason. Memory holds a verdict's position here."""

    NEW = "holding", "too few samples so far"
    SAME = "holding", "the stream looks like the training data"
    ABSURD = "holding", "the inputs are far out of the model's range; check their scaling"
    NARROW = "fallen back", "the predictions cover too few classes to learn from"
    VARIED = "learning", "the stream covers enough classes, and may have drifted"
    FAILED = "fallen back", "the model failed on the held samples"  # in saved states only


def verdict(memory: Memory) -> Verdict:
    return list(Verdict)[int(memory.get("verdict", 0))]


def record(memory: Memory, found: Verdict) -> None:
    memory["verdict"] = torch.tensor(list(Verdict).index(found))


def drift(memory: Memory) -> float | None:
    """The distance from the source's statistics, in their deviations, averaged over the layers."""
    distances = memory.get("distances")
    return None if distances is None or not len(distances) else distances.sqrt().mean().item()


def forget(memory: Memory) -> None:
    classes.forget(memory)
    for name in _NAMES:
        memory.pop(name, None)


def survey(step: Step, answered: Tensor, variety: float) -> Prediction:
    """Predict for one more window, and record the verdict on the recent ones."""
    memory, network = step.memory, step.network
    source = memory["source moments"]
    if "chain" not in memory:
        memory["chain"] = torch.tensor(is_chain(step))
    # With no shortcut around them, the deep layers' moves would erase the class altogether.
    chain = bool(memory["chain"])
    blending = Blending(
        network, source, source, momentum=1.0, share=_SHARE, trial=True, spare_deep=chain
    )
    prediction = step.run_source(blending.statistics)
    doubts = classes.doubt(prediction)
    if doubts.isfinite().all() and (blending.distances[:1] < _ABSURD).all():
        weight, spreads = next_weight(memory, "surveys", _HORIZON), blending.spreads.square()
        # A window's moments are off by a standard error, which is no drift.
        distances = (blending.distances.square() - spreads / len(doubts)).relu()
        average(memory, "distances", distances, weight)
        average(memory, "spreads", spreads, weight)
        average(memory, "doubt", doubts.mean(), weight)
        classes.count(memory, prediction, answered)
        found = _judge(memory, variety)
        if (verdict(memory), found) == (Verdict.VARIED, Verdict.NARROW):
            classes.recount(memory)  # or the variety of the past would soon overturn this
            classes.count(memory, prediction, answered)
        record(memory, found)
    else:
        forget(memory)
        record(memory, Verdict.ABSURD)
    return prediction


def is_unsure(memory: Memory, variety: float) -> bool:
    """Whether the verdict on the classes rests on little, is close, or no longer holds."""
    judged = verdict(memory)
    return judged in (Verdict.NARROW, Verdict.VARIED) and (
        classes.is_close(memory, variety) or _judge(memory, variety) is not judged
    )


def leeway(memory: Memory, variety: float) -> float:
    """From 0 to 1: how much of the full change of statistics a narrow stream has earned.

    A strong shift leaves little to lose, so there a part of the variety earns a part.
    """
    if (ratio := float(_ratios(memory).mean())) <= _STRONG:
        return 0.0
    least = _LEAST_COVER * min(1, _EXTREME / ratio) ** 2
    earned = max(0, classes.cautious_cover(memory, variety) - least) / (1 - least)
    return min(1, earned * ratio / _SEVERE)


def urgency(memory: Memory) -> float:
    """From 0 to 1. Where there are no statistics to compare, doubt is the only sign of drift."""
    ratios = _ratios(memory)
    sign = (ratios.mean() / _CLEAR).square() if len(ratios) else memory["doubt"]
    return float(sign.clamp(_LEAST_URGENCY, 1))


def _judge(memory: Memory, variety: float) -> Verdict:
    ratios = _ratios(memory)
    if len(ratios) and ratios.mean() <= _DRIFTED:
        return Verdict.SAME
    if verdict(memory) is Verdict.VARIED:
        varied = classes.cover(memory, variety) >= _HYSTERESIS * classes.enough(memory)
    else:
        varied = classes.cautious_cover(memory, variety) >= classes.enough(memory)
    return Verdict.VARIED if varied else Verdict.NARROW


def _ratios(memory: Memory) -> Tensor:
    """Each layer's distance from the source, in units of the spread between samples."""
    return torch.sqrt(memory["distances"] / (memory["spreads"] + 1e-8))
