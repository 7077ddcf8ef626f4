"""Random image changes that keep the class (CoTTA's and ROID's), and that destroy it (DeYO's)."""

import torch
from torch import Tensor
from torch.nn import functional

from tipi.core.normalization import Normalization, pixel_scale


def augment(
    x: Tensor,
    normalization: Normalization | None,
    generator: torch.Generator,
    *,
    strong: bool = False,
) -> Tensor:
    """Jitter the colours, turn, shift, scale and flip. One draw serves the whole batch.

    That is ROID's. The `strong` one is CoTTA's: it also blurs and adds noise, and it pads with the
    edge instead of a reflection.
    """
    # Imported here because it takes a second, which most methods need not wait for.
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional as image

    def between(low: float, high: float) -> float:
        return low + (high - low) * torch.rand((), generator=generator, device=x.device).item()

    offset, unit = pixel_scale(x, normalization)
    pixels: Tensor = (x * unit + offset).clamp(0, 1)
    jitters = [
        (image.adjust_brightness, 0.6, 1.4),
        (image.adjust_contrast, 0.7, 1.3),
        (image.adjust_saturation, 0.5, 1.5),
        (image.adjust_hue, -0.06, 0.06),
        (image.adjust_gamma, 0.7, 1.3),
    ]
    if x.shape[1] in (1, 3):  # other channels are not colours
        for index in torch.randperm(5, generator=generator, device=x.device).tolist():
            jitter, low, high = jitters[index]
            pixels = jitter(pixels, between(low, high))

    size = list(x.shape[2:])
    margins = [size[1] // 2, size[0] // 2]
    pixels = image.pad(pixels, margins, padding_mode="edge" if strong else "reflect")
    pixels = image.affine(
        pixels,
        angle=between(-15, 15),
        translate=[round(between(-1, 1) * side / 16) for side in reversed(pixels.shape[2:])],
        scale=between(0.9, 1.1),
        shear=[0.0, 0.0],
        interpolation=InterpolationMode.BILINEAR,
    )
    if strong:  # of the padding, only what the kernel reaches needs blurring
        pixels = image.center_crop(pixels, [side + 4 for side in size])
        pixels = image.gaussian_blur(pixels, [5, 5], [between(0.001, 0.5)])
    pixels = image.center_crop(pixels, size)
    if between(0, 1) < 0.5:
        pixels = pixels.flip(-1)
    if strong:
        noise = torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)
        pixels = pixels + 0.005 * noise
    return (pixels.clamp(0, 1) - offset) / unit


def shuffle_tiles(x: Tensor, generator: torch.Generator, *, grid: int = 4) -> Tensor:
    """Cut each image into grid × grid tiles, and put them back in an order of its own."""
    samples, channels, *size = x.shape
    height, width = (max(1, side // grid) for side in size)
    tiles = _resize(x, [grid * height, grid * width])
    tiles = tiles.reshape(samples, channels, grid, height, grid, width)
    tiles = tiles.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    order = torch.rand(samples, grid * grid, generator=generator, device=x.device).argsort()
    tiles = tiles[torch.arange(samples, device=x.device)[:, None], order]
    tiles = tiles.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5)
    return _resize(tiles.reshape(samples, channels, grid * height, grid * width), size)


def _resize(x: Tensor, size: list[int]) -> Tensor:
    if list(x.shape[2:]) == size:
        return x
    resized: Tensor = functional.interpolate(x, size, mode="bilinear", antialias=True)
    return resized
