"""Every tuned number of the default method. docs/default.md explains how they are used."""

from collections.abc import Sequence
from dataclasses import dataclass

from tipi.common.errors import TipiError
from tipi.methods.method import Method
from tipi.methods.settings import Count, NonNegative


@dataclass(frozen=True, kw_only=True)
class StreamOptions(Method):
    window: Count = 16
    """The samples that one update is made from."""
    horizon: Count = 128
    """The samples that averages cover. After a change, this many are all learned from."""
    effort: NonNegative = 1 / 8
    """The share of the windows that is still learned from once a shift has lasted."""

    tolerance: NonNegative = 0.17
    """The drift of clean, varied images from augmented training images."""
    image_drift: NonNegative = 0.45
    """The drift of one unusual clean image, and so the most that content can explain."""

    blend: NonNegative = 0.5
    """How far a BatchNorm layer moves toward a stream of varied classes. The moves compound."""
    probe_blend: NonNegative = 0.25
    """The same, for counting the classes. It undoes a collapse, but does not erase a class."""
    concentration_limit: NonNegative = 0.16
    """The concentration of the classes at which the middle layer stops moving."""

    filter_rate: NonNegative = 0.3
    """Adam's rate for the input filter, for each unit of drift. 0 turns the filter off."""
    rate: NonNegative = 0.005
    """Adam's rate for `parameters`, which learn only in a model without BatchNorm."""
    pull: NonNegative = 0.01
    """How far each step draws back to the source, so that a long stream stays stable."""
    entropy_weight: NonNegative = 1.0
    diversity_floor: NonNegative = 0.05
    """Bounds the penalty on a common class, so that a sure answer outweighs it."""
    invariance_weight: NonNegative = 0.0
    """Of TIPI's loss, which costs two more passes for each step."""
    radius: NonNegative = 0.008
    """Of its perturbation, in standard deviations of the input."""
    parameters: str | Sequence[str] = "norm"
    """"norm", "shallow-norm", "features" (all but the head), or glob patterns over names."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.concentration_limit or self.horizon < self.window:
            raise TipiError(
                f"{self.name}'s concentration_limit must be above 0, and horizon at least window"
            )
        if max(self.effort, self.blend, self.probe_blend, self.pull) > 1:
            raise TipiError(f"{self.name}'s effort, blend, probe_blend and pull must be at most 1")

    def weight(self, samples: int, seen: int) -> float:
        """Of new samples in an average. Early ones fade fast, as the filter was still moving."""
        return samples / min((seen + 2 * samples) / 2, self.horizon)
