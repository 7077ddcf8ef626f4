"""The predict-and-learn loop over a stream, which every command uses."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from tipi.adapter import Adapter
from tipi.errors import TipiError
from tipi.network.outputs import Prediction

Tag = TypeVar("Tag")


@dataclass(frozen=True)
class Answer:
    probabilities: Tensor
    """Of shape (B, C), in float32 on the CPU. A non-finite input has a row of NaN."""
    seconds: float


def run(adapter: Adapter, batches: Iterable[tuple[Tensor, Tag]]) -> Iterator[tuple[Answer, Tag]]:
    """Answer each batch in turn. Its tag, which may hold labels, never reaches the adapter."""
    for x, tag in batches:
        start = time.perf_counter()
        prediction = Prediction(adapter(x), adapter.network.reader)
        if prediction.scores.ndim != 2:
            raise TipiError(
                f"the model's output has shape {tuple(prediction.scores.shape)}, not one score "
                "for each class; use tipi.adapt from Python for dense tasks"
            )
        # The copy to the CPU waits for the device, so the clock stops after it.
        probabilities = prediction.probabilities.float().cpu()
        yield Answer(probabilities, time.perf_counter() - start), tag
