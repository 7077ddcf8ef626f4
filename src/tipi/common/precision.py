"""State is kept in float32 or wider. Only passes that take a gradient may run in less."""

from collections.abc import Callable

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)
_LEAST_VALUES = 3 * 96 * 96  # in a sample; for less, the casts would cost what they save


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def at_least_float32(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make one of `Module.to`'s conversions stop short of half precision."""

    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return tensor.to(result.device, torch.float32) if result.dtype in _HALVES else result

    return converted


def bfloat16_pays(x: Tensor) -> bool:
    """Whether the input is large, and its device computes in bfloat16 natively."""
    if x[:1].numel() < _LEAST_VALUES:
        return False
    if x.device.type == "cuda":
        return torch.cuda.get_device_capability(x.device) >= (8, 0)
    features = torch.cpu.get_capabilities() if x.device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
