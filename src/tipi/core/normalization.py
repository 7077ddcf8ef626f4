"""The mean and standard deviation that were applied to the model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError

PerChannel = float | Sequence[float] | Tensor


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, given: tuple[PerChannel, PerChannel]) -> Self:
        pair = given if isinstance(given, Sequence) else ()
        # By way of lists, as some devices have no float64.
        lists = [part.tolist() if isinstance(part, Tensor) else part for part in pair]
        parts = [torch.tensor(part, dtype=torch.float64, device="cpu").flatten() for part in lists]
        if len(parts) != 2 or not (parts[0].isfinite().all() and (parts[1] > 0).all()):
            raise TipiError(f"normalization must be (mean, std) with std above 0, not {given}")
        return cls(tuple(parts[0].tolist()), tuple(parts[1].tolist()))

    @classmethod
    def carried_by(cls, model: nn.Module) -> Self | None:
        """What a timm model says, unless it was rebuilt for another number of channels."""
        config = getattr(model, "pretrained_cfg", None) or {}
        first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
        if first is None or len(config.get("mean", ())) != first.in_channels:
            return None
        return cls.of((config["mean"], config["std"]))

    def like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation, shaped to broadcast over the channels of `x`."""
        if {len(self.mean), len(self.std)} - {1, x.shape[1]}:
            raise TipiError(
                f"normalization has {len(self.mean)} means and {len(self.std)} deviations, but "
                f"the input has {x.shape[1]} channels; give one value for each channel"
            )
        shape = (-1, *[1] * (x.ndim - 2))
        return x.new_tensor(self.mean).view(shape), x.new_tensor(self.std).view(shape)


def pixel_scale(x: Tensor, normalization: Normalization | None) -> tuple[Tensor, Tensor]:
    """The offset and the unit for which `x * unit + offset` is in [0, 1].

    With no normalization, the input is taken as such pixels, or else stretched to fit.
    """
    if normalization:
        return normalization.like(x)
    low, high = x.min().clamp_max(0), x.max().clamp_min(1)
    return -low / (high - low), 1 / (high - low)
