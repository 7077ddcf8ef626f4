"""Keeping blank, frozen and wrongly scaled inputs out of what is learned."""

import torch
from torch import Tensor

from tipi.core.state import HELD
from tipi.methods.step import Memory, Step

_OVERSHOOT = 16  # pixels in 0..255 are a hundred times too large, and drift rarely comes near this
_PATIENCE = 256  # samples, after which a larger range is the stream's own
_LARGEST = 1e9  # the square of anything much larger overflows
_PREVIOUS = f"{HELD} previous"


def sound(step: Step, x: Tensor) -> Tensor:
    """Which samples are fit to learn from. The others are counted in the status."""
    memory, kept = step.memory, step.everything[: len(x)]
    channels = x.flatten(2) if x.ndim > 2 else x.reshape(len(x), 1, -1)
    low, high = channels.amin(2), channels.amax(2)
    if x.is_floating_point():
        peaks = torch.maximum(-low, high).amax(1)
        over = peaks > _OVERSHOOT * memory.get("peak", _LARGEST)
        counts = memory.get("overshoots", 0) + over.cumsum(0)
        memory["overshoots"] = counts[-1]
        in_range = (~over | (counts > _PATIENCE)) & (peaks < _LARGEST)
        kept = step.keep(kept, in_range, "out-of-range input")
    if channels.shape[2] > 1:
        kept = step.keep(kept, (low < high).any(1), "blank input")
    rows = [memory.get(_PREVIOUS, x.new_zeros(0)), *x]
    fresh = [not torch.equal(rows[index], rows[index + 1]) for index in range(len(x))]
    memory[_PREVIOUS] = x[-1].clone()
    return step.keep(kept, kept.new_tensor(fresh), "repeated input")


def note_range(memory: Memory, x: Tensor) -> None:
    """Judge the next samples' range by this window's."""
    if x.is_floating_point():
        peak = torch.maximum(-x.amin(), x.amax()).clamp_min(1)
        memory["peak"] = peak.log2().ceil().exp2()  # rounded, as a saved state holds no input
        memory.pop("overshoots", None)
