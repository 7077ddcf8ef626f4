"""What an input's labels and folders mean for one model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tipi.common.errors import TipiError
from tipi.data.labels import class_indices
from tipi.predict.inputs import InputLabels, OpenInput


class Feed(NamedTuple):
    """An input, with each image's true class and the order to read in."""

    source: OpenInput
    truth: Callable[[int], int | None]
    shuffle: np.random.Generator | None


def plan(
    source: OpenInput,
    names: Sequence[str],
    ids: Sequence[str] | None,
    *,
    shuffle: bool | None,
    seed: int,
    note: Callable[[str], None],
) -> Feed:
    """The order depends on the folders alone, so giving labels never changes a prediction."""
    for reason in source.set_aside:
        note(f"no accuracy from {reason}")
    truth = _true_classes(source.labels, names, ids, note)
    if shuffle is None and source.several_folders:
        shuffle = True
        note("shuffling, as folders may sort images by class; --no-shuffle keeps their order")
    return Feed(source, truth, np.random.default_rng(seed) if shuffle else None)


def _true_classes(
    labels: InputLabels | None,
    names: Sequence[str],
    ids: Sequence[str] | None,
    note: Callable[[str], None],
) -> Callable[[int], int | None]:
    """Each image's class. Labels that nobody asked for and that do not fit are set aside."""
    if labels is None:
        return lambda _: None
    given = [text for text in labels.texts if text]
    try:
        indices = class_indices(given, names, ids, folders=labels.folders).tolist()
    except TipiError as error:
        if labels.required:
            raise TipiError(f"{labels.origin}: {error}") from error
        note(f"no accuracy from {labels.origin}: {error}")
        return lambda _: None
    classes: dict[str | None, int] = dict(zip(given, indices, strict=True))
    if frames := labels.frames:
        return lambda index: classes.get(frames.label(index))
    note(f"labels for {len(given)} of {len(labels.texts)} images from {labels.origin}")
    return lambda index: classes.get(labels.texts[index])
