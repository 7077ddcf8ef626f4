"""A model together with what it takes to use it."""

from dataclasses import dataclass

from torch import nn

from tipi.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Pretrained:
    module: nn.Module
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = None
    """The name of each class, where the model names them."""
    ids: tuple[str, ...] | None = None
    """The WordNet id of each class, for ImageNet models."""
