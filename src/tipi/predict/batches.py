"""Inputs cut into batches, and decoded while the model works."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tipi.common.errors import TipiError, or_error
from tipi.data.dataset import Pixels
from tipi.data.threads import in_order
from tipi.models import Preprocessing
from tipi.predict.feeds import Feed
from tipi.predict.inputs import InputImage, LazyImage


class Tag(NamedTuple):
    """What is known of an image besides its pixels. The method never sees it."""

    name: str
    truth: int | None


def batches(
    feeds: Iterable[Feed],
    preprocessing: Preprocessing,
    *,
    size: int,
    crop: bool,
    failed: Callable[[str], None],
    wanted: Callable[[InputImage], bool],
) -> Iterator[tuple[Tensor, tuple[Tag, ...]]]:
    """Batches of `size` images that are `wanted`. `failed` hears of the unreadable ones."""

    def images(feed: Feed) -> Iterator[tuple[Pixels, Tag]]:
        source, truth, shuffle = feed

        @or_error
        def fitted(read: LazyImage) -> tuple[Pixels, Tag]:
            index, pixels = read
            image = preprocessing.fit(pixels(), crop=crop)
            return image, Tag(source.image(index).name, truth(index))

        reads = source.read(
            shuffle, lambda index: wanted(source.image(index)), preprocessing.enough
        )
        for result in in_order(fitted, reads):
            if isinstance(result, TipiError):
                failed(str(result))
            else:
                yield result

    stream = chain.from_iterable(map(images, feeds))
    for batch in _one_ahead(lambda: list(islice(stream, size))):
        pixels, tags = zip(*batch, strict=True)
        yield preprocessing.tensor(np.stack(pixels)), tags


def _one_ahead[T](take: Callable[[], list[T]]) -> Iterator[list[T]]:
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(take)
        while batch := coming.result():
            coming = pool.submit(take)
            yield batch
