"""Pixel values of any numeric type, brought to 0..255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels

_ROUNDING = 0.01
_DARKEST_WHITE = 32  # Below this, overshoot of [0, 1] is likelier than a file of black images.
_DEEPEST_SENSOR = 14
"""The most bits that cameras commonly store in 16 without scaling them up."""
_STATE_DEPTH = "state the camera's bit depth, as in --bit-depth 12 (in a suite, bit_depth = 12)"


def check_bit_depth(bit_depth: int | None) -> None:
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise TipiError(f"the bit depth is {bit_depth}; give a whole number from 8 to 16")


def white_level(values: NDArray[Any], bit_depth: int | None = None) -> int:
    """The value that stands for white. Give it a whole file: one dark image would mislead.

    `bit_depth` is how many bits are in use, in integers that have more than 8.
    """
    if values.dtype == np.uint8:
        return 255
    if values.dtype.kind not in "biuf":
        raise TipiError(f"holds {values.dtype} values, not pixels; save the images as uint8")
    low = high = 0.0
    # A buffered iterator keeps memory bounded however large the mapped file is.
    for chunk in np.nditer(values, ["external_loop", "buffered"], buffersize=1 << 20):
        finite = (part := np.asarray(chunk))[np.isfinite(part)]
        low, high = min(low, float(finite.min(initial=0))), max(high, float(finite.max(initial=0)))
    deep = values.dtype.kind in "iu" and values.itemsize > 1 and low == 0
    if deep and (bit_depth or values.dtype.name == "uint16"):
        return deep_white_level(int(high), bit_depth)
    if low >= -_ROUNDING:
        if high <= 1 + _ROUNDING:
            return 1
        if _DARKEST_WHITE <= high <= 255 + _ROUNDING:
            return 255
    raise TipiError(
        f"values run from {low:g} to {high:g}, which is neither 0..1 nor 0..255; "
        + (_STATE_DEPTH if deep else "save the pixels as uint8, without normalisation")
    )


def deep_white_level(peak: int, bit_depth: int | None, significant: int = 16) -> int:
    """White for integers up to `peak`, of which the file calls `significant` bits real.

    Values can show that all 16 bits are in use, but never that fewer are: the scene may be dark.
    """
    needed = max(peak.bit_length(), 8)
    if bit_depth is None and needed <= min(significant, _DEEPEST_SENSOR):
        raise TipiError(
            f"its 16-bit values are all below {1 << needed}, so it is either dark or from a camera "
            f"of fewer bits; {_STATE_DEPTH}, or 16 if it is dark"
        )
    if bit_depth is not None and needed > bit_depth:
        raise TipiError(
            f"its values need {needed} bits, and the bit depth is given as {bit_depth}; "
            "state the right one with --bit-depth"
        )
    return (1 << (bit_depth or 16)) - 1


def to_bytes(values: NDArray[Any], white: int) -> Pixels:
    if values.dtype == np.uint8:
        return np.array(values, order="C")
    if white == 65535:  # The high byte, as Pillow reads 16-bit colour.
        return np.asarray(values >> 8, dtype=np.uint8, order="C")
    if not np.isfinite(values).all():
        raise TipiError("has NaN or infinite pixels; replace them")
    scaled = values.astype(np.float32) * (255 / white)
    return np.asarray(scaled.round().clip(0, 255), dtype=np.uint8, order="C")
