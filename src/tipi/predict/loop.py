"""The predict-and-learn loop over a stream, which every command uses."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tipi import Adapter, adapt
from tipi.common.errors import TipiError
from tipi.methods import Method
from tipi.models import Pretrained


@dataclass(frozen=True)
class Answer:
    probabilities: Tensor
    """Of shape (B, C), in float32 on the CPU. A non-finite input has a row of NaN."""
    seconds: float


def adapt_pretrained(model: Pretrained, method: str | Method, **options: Any) -> Adapter:
    """`tipi.adapt`, told what the model says of its task and its input."""
    normalization = model.preprocessing.mean, model.preprocessing.std
    return adapt(model.module, method, task=model.task, normalization=normalization, **options)


def prepare(
    model: Pretrained,
    method: Method,
    device: torch.device,
    *,
    seed: int = 0,
    source_data: Iterable[Tensor] | None = None,
) -> tuple[Adapter, tuple[str, ...]]:
    """A fresh adapter, and the name of each of its outputs."""
    fit = model.preprocessing
    adapter = adapt_pretrained(model, method, seed=seed, source_data=source_data).to(device)
    # Some mismatches of model and method show only in a call. They should stop the start.
    blank = fit.tensor(np.zeros((2, *fit.size, 3), np.uint8))
    classes = probabilities(adapter.fork(), blank).shape[1]
    names = model.labels or tuple(map(str, range(classes)))
    if len(names) != classes:
        raise TipiError(
            f"the model has {classes} outputs but {len(names)} label names; "
            "give it one name per class"
        )
    return adapter, names


def probabilities(adapter: Adapter, x: Tensor) -> Tensor:
    """Predict and learn, and return the answer as `Answer.probabilities` holds it."""
    found = adapter.probabilities(adapter(x))
    if found.ndim != 2:
        raise TipiError(
            f"the model's output has shape {tuple(found.shape)}, not one score "
            "for each class; use tipi.adapt from Python for dense tasks"
        )
    return found.float().cpu()


def run[Tag](
    adapter: Adapter, batches: Iterable[tuple[Tensor, Tag]]
) -> Iterator[tuple[Answer, Tag]]:
    """Answer each batch in turn. Its tag, which may hold labels, never reaches the adapter."""
    for x, tag in batches:
        start = time.perf_counter()
        answered = probabilities(adapter, x)  # The copy to the CPU waits for the device.
        yield Answer(answered, time.perf_counter() - start), tag
