"""A transformers image processor, restated as a `Preprocessing`.

Each processor has its own options and its own reading of the shared ones. So test images measure
what it does, and others then check the result against it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.models.preprocessing import Preprocessing

type ProcessImage = Callable[[Pixels], torch.Tensor]

SHAPES = ((250, 333), (600, 450))
TOLERANCE = 1 / 255
"""The mean error allowed on a smooth image, for pixels in [0, 1]."""


def as_preprocessing(processor: Any, *, grey: bool = False) -> Preprocessing:
    """`grey` says that the model has one channel, so that the processor is given grey images."""
    process = partial(_process, processor, "L" if grey else "RGB")
    try:
        interpolation = Image.Resampling(processor.resample).name.lower()
        candidates = list(_geometries(process, _colours(process, interpolation)))
        # Noise tells apart crops that differ by one pixel.
        rng = np.random.default_rng(0)
        noise = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in SHAPES]
        best = min(candidates, key=_error_against(process, noise))
        if not _error_against(process, [_ramps(*shape) for shape in SHAPES])(best) <= TOLERANCE:
            raise ValueError("it does more than resize, crop and normalise")
    except (ValueError, RuntimeError) as error:  # the processor's own, or one of those below
        cause = str(error).partition("\n")[0]
        raise TipiError(
            f"tipi cannot reproduce what {type(processor).__name__} does to an image ({cause}); "
            "write a factory that returns tipi.models.Pretrained(module, Preprocessing(...))"
        ) from error
    return best


def _process(processor: Any, mode: str, pixels: Pixels) -> torch.Tensor:
    inputs = processor(Image.fromarray(pixels).convert(mode), return_tensors="pt")
    if list(inputs) != ["pixel_values"] or inputs["pixel_values"].ndim != 4:
        raise ValueError(f"it returns {', '.join(inputs)}, and not one image tensor")
    return torch.as_tensor(inputs["pixel_values"][0])


def _colours(process: ProcessImage, interpolation: str) -> Preprocessing:
    """However a processor rescales and normalises, flat colours reveal it as a mean and std."""
    black, white, red = (
        process(np.full((*shape, 3), colour, np.uint8))
        for shape, colour in ((SHAPES[0], 0), (SHAPES[1], 255), (SHAPES[0], (255, 0, 0)))
    )
    if black.shape != white.shape:
        raise ValueError("the size of its output depends on the image")
    _, height, width = black.shape
    zero, one, redness = (x[:, height // 2, width // 2].double() for x in (black, white, red))
    return Preprocessing(
        (height, width),
        mean=tuple((zero / (zero - one)).round(decimals=6).add(0.0).tolist()),  # not -0.0
        std=tuple((1 / (one - zero)).round(decimals=6).tolist()),
        interpolation=interpolation,
        bgr=bool(redness[0] == zero[0]),
        round_down=True,
    )


def _geometries(process: ProcessImage, uncropped: Preprocessing) -> Iterator[Preprocessing]:
    """Each way of scaling and cropping that comes close to what the processor keeps."""
    across = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3))
    height, width = uncropped.size
    levels = 255 * uncropped.std[0]
    rows = _lengths(process(across.swapaxes(0, 1))[0, :, width // 2] * levels)
    columns = _lengths(process(across)[0, height // 2] * levels)
    for resize in product(rows, columns):
        yield replace(uncropped, resize=resize, crop_mode="squash")
        if resize[0] == resize[1]:  # the length of the shortest edge
            yield replace(uncropped, resize=resize, crop_mode="center")


def _lengths(levels: torch.Tensor) -> list[int]:
    """The likely lengths of a whole ramp, of which `levels` is the part left after cropping."""
    margin = len(levels) // 4  # which may be padding
    middle = levels[margin : len(levels) - margin].numpy()
    slope = np.polyfit(np.arange(len(middle)), middle, 1)[0]
    length = round(256 / slope)  # scaled to n pixels, the ramp rises by 256 / n in each
    return [max(length + error, 1) for error in (0, -1, 1, -2, 2)]


def _error_against(process: ProcessImage, images: list[Pixels]) -> Callable[[Preprocessing], float]:
    """A function for the mean distance from the processor's output, for pixels in [0, 1]."""
    theirs = torch.stack([process(image) for image in images])

    def error(preprocessing: Preprocessing) -> float:
        ours = preprocessing.tensor(np.stack([preprocessing.fit(image) for image in images]))
        return float((ours - theirs).abs().mean()) * max(preprocessing.std)

    return error


def _ramps(height: int, width: int) -> Pixels:
    down, across = np.mgrid[0 : 255 : height * 1j, 0 : 255 : width * 1j]
    return np.stack([down, across, 255 - down], axis=-1).astype(np.uint8)
