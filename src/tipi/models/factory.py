"""The user's own model, named as `package.module:factory`."""

import inspect
from collections.abc import Callable
from pathlib import Path

from torch import nn

from tipi.common.errors import TipiError
from tipi.common.imports import resolve
from tipi.models.pretrained import Pretrained, check_input
from tipi.models.weights import fingerprint, load_weights, read_weights


def load(name: str, weights: Path | None) -> Pretrained:
    factory = _find(name)
    model = _described(name, factory())
    if weights is not None:
        load_weights(model.module, read_weights(weights))
    # Only a second call tells a factory that loads weights from one that draws them at random.
    elif fingerprint(model.module) != fingerprint(_described(name, factory()).module):
        raise TipiError(f"{name} returns random weights; give a weights file")
    remedy = "give its Preprocessing the model's size, and one mean and std for each channel"
    check_input(name, model, remedy)
    return model


def _find(name: str) -> Callable[[], object]:
    factory = resolve(name)
    if not callable(factory):
        raise TipiError(f"{name} is not a function; name one that returns the model")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise TipiError(f"cannot call {name} ({error}); a factory takes no arguments") from error
    return factory


def _described(name: str, made: object) -> Pretrained:
    if isinstance(made, Pretrained):
        return made
    if not isinstance(made, nn.Module):
        raise TipiError(f"{name} returned {type(made).__name__}; return a torch.nn.Module")
    if not hasattr(made, "pretrained_cfg"):
        # A guess at the mean and std would run, and quietly cost accuracy.
        raise TipiError(
            f"{name} does not say what input its model takes; return "
            "tipi.models.Pretrained(module, tipi.models.Preprocessing(size, mean, std), labels)"
        )
    from tipi.models import from_timm

    return from_timm.describe(made)
