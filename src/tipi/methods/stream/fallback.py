"""A stream of few classes: correct the statistics only where the survey shows that it helps.

A shift pushes a model toward a few classes. If the stream holds just those, the model is right by
luck, and a correction would do harm.
"""

import torch
from torch import Tensor

from tipi.core.statistics import RUNNING
from tipi.methods.step import Memory, Step
from tipi.methods.stream import classes, learning, survey
from tipi.methods.stream.averages import average
from tipi.tasks.outputs import Prediction

_SUPPORT = 0.7  # from -1 to 1: how far the survey must prefer the new answers to the old
_LITTLE_TO_LOSE = 0.55  # leeway


@torch.no_grad()
def correct(step: Step, surveyed: Prediction, blend: float, variety: float) -> bool:
    """Try a correction on the window, and say whether it stays."""
    memory, network = step.memory, step.network
    leeway = survey.leeway(memory, variety)
    tried = learning.track(step, blend * leeway)
    stays = not torch.equal(network.state.moments(), memory["source moments"])
    if step.task.has_classes:  # or there are none to be lucky in
        source = step.run_source(RUNNING) if stays else tried
        _weigh(memory, surveyed, source, tried)
        stays &= _is_safe(memory, leeway, variety)
    if not stays:
        network.state.restore(step.origin)
    if stays != bool(memory.get("corrected")):
        classes.forget_answers(memory)
    memory["corrected"] = torch.tensor(stays)
    return stays


def _is_safe(memory: Memory, leeway: float, variety: float) -> bool:
    supported, toward_the_stream = (memory["case"] > 0).tolist()
    return (
        (supported and (toward_the_stream or leeway > _LITTLE_TO_LOSE))
        or leeway == 1
        or classes.take_turns(memory, variety)  # luck with one class is paid for with the others
    )


def _weigh(memory: Memory, surveyed: Prediction, old: Prediction, new: Prediction) -> None:
    """Add a window to the case for a correction: by its samples, and by its classes."""
    gained = new.class_mix(votes=1) - old.class_mix(votes=1)
    case = torch.stack([_support(surveyed, old, new), gained.mean(0) @ memory["class mix"]])
    average(memory, "case", case, 1 / int(memory["counts"]))


def _support(surveyed: Prediction, old: Prediction, new: Prediction) -> Tensor:
    """Above zero if, where the answers differ, the survey sides with the new ones."""
    before, after = (p.log_probabilities.argmax(1, keepdim=True) for p in (old, new))
    judged = surveyed.log_probabilities
    preference = ((judged.gather(1, after) - judged.gather(1, before)) / 2).tanh()
    return (preference - _SUPPORT * (before != after)).mean()
