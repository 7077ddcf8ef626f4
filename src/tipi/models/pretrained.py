"""A model together with what it takes to use it."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from tipi.common.errors import TipiError
from tipi.common.problem_types import ModelTask
from tipi.models.preprocessing import Preprocessing

type Names = tuple[str, ...] | None


@dataclass(frozen=True)
class Pretrained:
    module: nn.Module
    preprocessing: Preprocessing
    labels: Names = None
    """The name of each class, where the model names them."""
    ids: Names = None
    """The WordNet id of each class, for ImageNet models."""
    task: ModelTask = "classification"
    """Whether the outputs are exclusive classes, labels that each apply or not, or plain values."""

    def __post_init__(self) -> None:
        for name, kind in (("module", nn.Module), ("preprocessing", Preprocessing)):
            if not isinstance(value := getattr(self, name), kind):
                raise TipiError(
                    f"{name} is a {type(value).__name__}; "
                    "write Pretrained(module, Preprocessing(size, mean, std), labels)"
                )
        if self.task not in get_args(ModelTask):
            raise TipiError(f"task is {self.task!r}; use {', '.join(get_args(ModelTask))}")
        for name in ("labels", "ids"):
            names = getattr(self, name)
            if names is not None and not (
                isinstance(names, tuple | list) and all(isinstance(each, str) for each in names)
            ):
                raise TipiError(f"{name} is not a tuple of strings; give one for each class")


@torch.no_grad()
def check_input(name: str, model: Pretrained, remedy: str) -> None:
    """Refuse a module that cannot take what its preprocessing produces."""
    shape = len(model.preprocessing.mean), *model.preprocessing.size
    blank = torch.zeros(2, *shape)
    floats = (each for each in model.module.parameters() if each.is_floating_point())
    try:
        model.module.eval()(blank.to(next(floats, blank)))
    except (AssertionError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise TipiError(
            f"{name} cannot take images of shape {shape} ({cause}); {remedy}"
        ) from error
