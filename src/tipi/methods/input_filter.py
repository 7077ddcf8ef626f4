"""An image filter that can undo blur, noise, haze and tint, but is too small to erase a class.

It mixes in a 3x3 median, scales bands of spatial frequency, and adds an offset to each channel.
Its numbers are one vector, and zeros leave an image as it is.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tipi.common.precision import widened
from tipi.common.trees import map_tensors, nodes, replaced
from tipi.core.rows import Arguments, main_input

_BANDS = 6  # about an octave apart, from waves of 64 pixels to waves of 2
_MOST_CHANNELS = 4


class FilterParts(NamedTuple):
    gain: Tensor
    luma: Tensor
    """The logarithm of each band's gain, which `gain` adds to."""
    chroma: Tensor
    """A further gain, for what the channels do not have in common."""
    offset: Tensor
    median: Tensor

    @classmethod
    def of(cls, numbers: Tensor) -> FilterParts:
        return cls(*numbers.split([1, _BANDS, _BANDS, _MOST_CHANNELS, 1]))


def identity(like: Tensor) -> Tensor:
    return like.new_zeros(2 + 2 * _BANDS + _MOST_CHANNELS)


def constrained(numbers: Tensor) -> Tensor:
    return torch.cat([numbers[:-1], numbers[-1:].clamp(0, 1)])


def is_images(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim == 4 and x.shape[1] <= _MOST_CHANNELS


def filtered(arguments: Arguments, numbers: Tensor) -> Arguments:
    """A call, with its batch or its list of images filtered."""
    parts = dict(nodes(arguments))
    path = main_input(parts)
    if is_images(parts[path]):
        return replaced(arguments, {path: apply(parts[path], numbers)})  # type: ignore[no-any-return]
    if isinstance(images := parts[path[:-1]], list | tuple) and is_images(parts[path][None]):
        images = map_tensors(lambda x: apply(x[None], numbers)[0] if x.ndim == 3 else x, images)
        return replaced(arguments, {path[:-1]: images})  # type: ignore[no-any-return]
    return arguments


def apply(images: Tensor, numbers: Tensor) -> Tensor:
    """Filter (B, C, H, W) images. It acts on their cosine transform, so edges do not wrap round."""
    x = widened(images)
    parts = FilterParts.of(numbers.to(x))
    x = x + parts.median * (_median(x) - x)
    rows, columns = _cosines(x.shape[2], x), _cosines(x.shape[3], x)
    level = x.mean((2, 3), keepdim=True)
    spectrum = rows @ (x - level) @ columns.T
    luma, bands = spectrum.mean(1, keepdim=True), _bands(x)
    spectrum = luma + (spectrum - luma) * (bands @ parts.chroma).exp()
    spectrum = spectrum * (parts.gain + bands @ parts.luma).exp()
    offset = parts.offset[: x.shape[1], None, None] / 2
    return (rows.T @ spectrum @ columns + level + offset).to(images.dtype)


def describe(numbers: Tensor) -> list[str]:
    """What the filter does, in plain words. Changes of under a fifth are left out."""
    parts = FilterParts.of(numbers)
    coarse, fine = (half.mean() for half in parts.luma.chunk(2))
    effects = {
        ("raising the contrast", "lowering the contrast"): parts.gain + coarse,
        ("sharpening", "smoothing"): fine - coarse,
        ("strengthening the colours", "fading the colours"): parts.chroma.mean(),
        ("brightening", "darkening"): parts.offset[:3].mean(),
        ("removing a tint", ""): parts.offset[:3].std(),
        ("removing speckles", ""): parts.median,
    }
    return [words[bool(size < 0)] for words, size in effects.items() if abs(size) > 0.2]


def attach(model: nn.Module, numbers: Tensor) -> None:
    """Make a plain model filter its input. The buffer keeps its weights from loading without."""
    name = "input_filter"
    while hasattr(model, name):  # an export that was adapted again
        name += "_before"
    model.register_buffer(name, numbers.clone())
    model.register_forward_pre_hook(partial(_filter_input, name), with_kwargs=True, prepend=True)


def _filter_input(name: str, model: Any, args: Any, kwargs: Any) -> Arguments:
    return filtered((args, kwargs), getattr(model, name))


def _median(x: Tensor) -> Tensor:
    """Of three along the rows, then along the columns."""

    def middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))

    x = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    x = middle(x[..., :-2], x[..., 1:-1], x[..., 2:])
    return middle(x[..., :-2, :], x[..., 1:-1, :], x[..., 2:, :])


def _cosines(size: int, like: Tensor) -> Tensor:
    """The orthonormal DCT-II."""
    k = torch.arange(size, dtype=like.dtype, device=like.device)
    scale = ((1 + k.clamp_max(1)) / size).sqrt()
    return scale[:, None] * torch.cos(math.pi / size * (k + 0.5) * k[:, None])


def _bands(x: Tensor) -> Tensor:
    """Of shape (H, W, bands): overlapping triangles over the logarithm of the frequency."""
    down, across, centres = (
        torch.arange(size, dtype=x.dtype, device=x.device) for size in (*x.shape[2:], _BANDS)
    )
    frequency = ((down[:, None] / len(down)) ** 2 + (across / len(across)) ** 2).sqrt()
    position = (frequency.clamp(2.0 ** (1 - _BANDS), 1.0).log2() + _BANDS - 1)[..., None]
    return (1 - (position - centres).abs()).relu()
