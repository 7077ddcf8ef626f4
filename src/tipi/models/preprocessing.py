"""How an image becomes the tensor that a model was trained on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow's conversion to grey


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width of the model's input."""
    mean: tuple[float, ...]
    """Per channel, for pixels in [0, 1]. A single value means a model of grey images."""
    std: tuple[float, ...]
    resize: tuple[int, int] | None = None
    """What an image is scaled to before the middle `size` is cut out. By default, `size`."""
    crop_mode: Literal["center", "squash", "border"] = "center"
    """Whether the image covers `resize`, is stretched to it, or fits inside a border."""
    interpolation: str = "bilinear"
    bgr: bool = False
    """Blue comes first in the model's input, and in `mean` and `std`."""
    round_down: bool = False
    """Where the crop starts on half a pixel: transformers rounds down, and timm to even."""

    def __post_init__(self) -> None:
        for name, size in (("size", self.size), ("resize", self.resize or self.size)):
            if np.shape(size) != (2,) or np.asarray(size).dtype.kind not in "iu" or min(size) < 1:
                raise TipiError(f"{name} is {size}; give (height, width) in whole pixels")
        if np.shape(self.mean) not in ((1,), (3,)) or np.shape(self.std) != np.shape(self.mean):
            raise TipiError(
                f"mean is {self.mean} and std is {self.std}; "
                "give three values each, or one each for a model of grey images"
            )
        if min(self.std) <= 0:
            raise TipiError(f"std is {self.std}; give values above zero")
        if self.crop_mode not in ("center", "squash", "border"):
            raise TipiError(f"crop_mode is {self.crop_mode!r}; use center, squash or border")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise TipiError(
                f"interpolation is {self.interpolation!r}; name a Pillow filter, such as bicubic"
            )
        # JSON and users give lists, which would neither hash nor equal an array's shape.
        for name in ("size", "mean", "std", "resize"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(value))

    @property
    def enough(self) -> int:
        """An image with sides this long loses nothing that `fit` would keep."""
        return 2 * max(self.resize or self.size)

    def fit(self, pixels: Pixels, *, crop: bool = True) -> Pixels:
        """Bring one (H, W, 3) image to `size`. With `crop=False` all of it is stretched to fit."""
        if pixels.shape[:2] == self.size:
            return pixels
        image = Image.fromarray(pixels)
        resample = Image.Resampling[self.interpolation.upper()]
        height, width = self.size
        if not crop:
            return np.array(image.resize((width, height), resample))
        full_height, full_width = self._scaled(image.height, image.width)
        top, rows = self._middle(full_height, height)
        left, columns = self._middle(full_width, width)
        # Only the part that is kept is scaled: the whole of a long thin image could fill memory.
        box = (
            left * image.width / full_width,
            top * image.height / full_height,
            (left + columns) * image.width / full_width,
            (top + rows) * image.height / full_height,
        )
        image = image.resize((columns, rows), resample, box)
        if (rows, columns) != self.size:
            x, y = width - columns, height - rows
            mean = np.broadcast_to(self.mean[::-1] if self.bgr else self.mean, 3)
            fill = tuple(round(255 * value) for value in mean)
            image = ImageOps.expand(image, (x // 2, y // 2, x - x // 2, y - y // 2), fill)
        return np.array(image)

    def tensor(self, batch: Pixels) -> torch.Tensor:
        """Turn (N, H, W, 3) pixels into a normalised, contiguous float32 (N, C, H, W) tensor."""
        x = torch.from_numpy(np.array(np.moveaxis(batch, -1, 1), np.float32, order="C")).div_(255)
        if len(self.mean) == 1:
            x = (x * _per_channel(LUMA)).sum(1, keepdim=True)
        elif self.bgr:
            x = x.flip(1)
        return x.sub_(_per_channel(self.mean)).div_(_per_channel(self.std))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        """The size of the whole image after scaling, rounded as torchvision and timm round it."""
        rows, columns = self.resize or self.size
        if self.crop_mode == "squash":
            return rows, columns
        if self.crop_mode == "center" and rows == columns:
            short = min(height, width)
            return height * rows // short, width * rows // short
        ratio = (max if self.crop_mode == "border" else min)(height / rows, width / columns)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _middle(self, length: int, wanted: int) -> tuple[int, int]:
        """The start and length of the middle `wanted` pixels, or of all if there are fewer."""
        spare = max(0, length - wanted)
        return spare // 2 if self.round_down else round(spare / 2), length - spare


def _per_channel(values: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
