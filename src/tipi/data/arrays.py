"""Images saved with NumPy, mapped from disk rather than loaded."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tipi.common.errors import TipiError
from tipi.common.special_files import check_regular
from tipi.data.dataset import Pixels
from tipi.data.images import check_size, to_rgb
from tipi.data.levels import to_bytes, white_level

SUFFIXES = (".npy", ".npz")
_CHANNELS = (1, 3, 4)
_LABELS = ("labels", "y")


@dataclass(frozen=True)
class ArrayImages:
    path: Path
    values: NDArray[Any]
    """(N, H, W, C)"""
    white: int
    unread: list[str]
    """The names of the file's arrays that are neither these images nor their labels."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int, /) -> Pixels:
        with _reading(f"{self.path}#{index}"):
            pixels = to_bytes(self.values[index], self.white)
        if pixels.shape[-1] == 3:
            return pixels
        return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


def read_arrays(
    path: Path, *, labelled: bool = True, bit_depth: int | None = None
) -> tuple[ArrayImages, NDArray[np.int64] | None]:
    """The images of a `.npy` or `.npz` file, and if `labelled`, any `labels` or `y` array."""
    check_regular(path)
    with _reading(path):
        if path.suffix.lower() == ".npz":
            names, arrays = _unpack(path, _LABELS if labelled else ())
        else:
            names, arrays = [], {"images": _map(path)}
        images = _images_among(arrays)
        values = _channels_last(arrays.pop(images))
        check_size(values.shape[2], values.shape[1])
        key = next((name for name in _LABELS if labelled and name in arrays), None)
        labels = _whole_numbers(arrays[key], len(values)) if key else None
        unread = [name for name in names if name not in (images, key)]
        white = white_level(values[..., :3], bit_depth)  # Opaque alpha says nothing of the depth.
        return ArrayImages(path, values, white, unread), labels


def read_label_array(path: Path, count: int) -> NDArray[np.int64]:
    """One class index for each of `count` images, from a `.npy` file."""
    if path.suffix.lower() != ".npy":
        raise TipiError(f"{path} cannot label an array; give a .npy of one class index per image")
    check_regular(path)
    with _reading(path):
        return _whole_numbers(_map(path), count)


def write_npy(file: IO[bytes], images: Iterable[Pixels], count: int) -> None:
    """Write `count` images of one size as a single array, holding one at a time."""
    for index, pixels in enumerate(images):
        if index == 0:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, *pixels.shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(pixels.tobytes())


@contextmanager
def _reading(name: Path | str) -> Iterator[None]:
    try:
        yield
    except TipiError as error:
        raise TipiError(f"{name}: {error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TipiError(
            f"{name}: damaged, or not plain numbers ({error}); "
            "save it again with numpy.save or numpy.savez"
        ) from error


def _map(path: Path | str) -> NDArray[Any]:
    return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def _unpack(path: Path, labels: tuple[str, ...]) -> tuple[list[str], dict[str, NDArray[Any]]]:
    """The name of every member, and those that may be wanted.

    NumPy cannot map an archive's members, so they go to temporary files that the maps keep.
    """
    with (
        zipfile.ZipFile(path) as archive,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        return list(members), {
            name: _map(archive.extract(member, folder))
            for name, member in members.items()
            if "images" not in members or name in ("images", *labels)
        }


def _images_among(arrays: dict[str, NDArray[Any]]) -> str:
    if "images" in arrays:
        return "images"
    candidates = [name for name, values in arrays.items() if values.ndim >= 3]
    if len(candidates) != 1:
        raise TipiError(f"cannot tell which of {list(arrays)} holds the images; name it `images`")
    return candidates[0]


def _channels_last(values: NDArray[Any]) -> NDArray[Any]:
    shape = values.shape
    if values.size == 0:
        raise TipiError(f"shape {shape} holds no pixels; save at least one image")
    if values.ndim == 3 and shape[2] in _CHANNELS:
        return values[None]
    if values.ndim == 3 and shape[0] != 3:  # Three grey images look like one colour image.
        return values[..., None]
    if values.ndim == 4 and (shape[1] in _CHANNELS) != (shape[3] in _CHANNELS):
        return values if shape[3] in _CHANNELS else values.transpose(0, 2, 3, 1)
    raise TipiError(
        f"cannot tell the images and channels in shape {shape}; "
        "save it as (N, H, W, 3) or (N, H, W, 1)"
    )


def _whole_numbers(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    if labels.shape not in ((count,), (count, 1)):
        raise TipiError(f"labels have shape {labels.shape} for {count} images; give one per image")
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels == labels // 1)).all():
        raise TipiError("labels are not whole numbers; save them as class indices")
    return labels.reshape(count).astype(np.int64)
