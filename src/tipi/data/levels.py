"""Pixel values of any numeric type, brought to 0..255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels

_ROUNDING = 0.01
_DARKEST_WHITE = 32  # Below this, overshoot of [0, 1] is likelier than a file of black images.


def white_level(values: NDArray[Any]) -> int:
    """The value that stands for white. Give it a whole file: one dark image would mislead."""
    if values.dtype == np.uint8:
        return 255
    if values.dtype.kind not in "biuf":
        raise TipiError(f"holds {values.dtype} values, not pixels; save the images as uint8")
    low = high = 0.0
    # A buffered iterator keeps memory bounded however large the mapped file is.
    for chunk in np.nditer(values, ["external_loop", "buffered"], buffersize=1 << 20):
        finite = (part := np.asarray(chunk))[np.isfinite(part)]
        low, high = min(low, float(finite.min(initial=0))), max(high, float(finite.max(initial=0)))
    if low >= -_ROUNDING:
        if high <= 1 + _ROUNDING:
            return 1
        if _DARKEST_WHITE <= high <= 255 + _ROUNDING:
            return 255
        if high > 255 and values.dtype.name == "uint16":
            return 65535
    raise TipiError(
        f"values run from {low:g} to {high:g}, which is neither 0..1 nor 0..255; "
        "save the pixels as uint8, without normalisation"
    )


def to_bytes(values: NDArray[Any], white: int) -> Pixels:
    if values.dtype == np.uint8:
        return np.array(values, order="C")
    if white == 65535:  # The high byte, as Pillow reads 16-bit colour.
        return np.asarray(values >> 8, dtype=np.uint8, order="C")
    if not np.isfinite(values).all():
        raise TipiError("has NaN or infinite pixels; replace them")
    scaled = values.astype(np.float32) * (255 / white)
    return np.asarray(scaled.round().clip(0, 255), dtype=np.uint8, order="C")
