"""Images like the training ones, as a method's `source_data`."""

from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from typing import NoReturn

import numpy as np
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.data.dataset import Dataset
from tipi.methods import DEFAULT
from tipi.models import Preprocessing, Pretrained
from tipi.predict.batches import batches
from tipi.predict.feeds import Feed
from tipi.predict.inputs import open_inputs
from tipi.predict.loop import adapt_pretrained

_BATCH = 64
_MOST_GIVEN = 2048  # what EATA asks for
_MOST_SUMMARISED = 512


def source_batches(
    path: Path | None, preprocessing: Preprocessing, bit_depth: int | None, *, crop: bool = True
) -> Iterator[Tensor] | None:
    """A fixed random choice of the images in a folder or an array, or a video's first frames."""
    if path is None:
        return None

    def failed(reason: str) -> NoReturn:
        raise TipiError(f"--source-data: {reason}")

    sources = open_inputs([path], bit_depth=bit_depth)
    feeds = [Feed(source, lambda _: None, np.random.default_rng(0)) for source in sources]
    found = batches(feeds, preprocessing, size=_BATCH, crop=crop, failed=failed, wanted=bool)
    return (x for x, _ in islice(found, _MOST_GIVEN // _BATCH))


def summarise(model: Pretrained, dataset: Dataset) -> None:
    """Give the model a summary of its training images, which the default method will find."""
    fit, rows = model.preprocessing, np.random.default_rng(0).permutation(len(dataset)).tolist()
    data = (
        fit.tensor(np.stack([fit.fit(dataset.images[row]) for row in part]))
        for part in batched(rows[:_MOST_SUMMARISED], _BATCH, strict=False)
    )
    # Every parameter is named, so that a model with no norm layer is not refused.
    summary = adapt_pretrained(
        model, DEFAULT, source_data=data, parameters="*"
    ).initial_state.summary
    vars(model.module)["source_summary"] = {k: t.cpu().clone() for k, t in vars(summary).items()}
