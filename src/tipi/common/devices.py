"""Choosing the device that a command runs on."""

import torch

from tipi.common.errors import TipiError


def usable_device(name: str | None) -> torch.device:
    """The named device, or the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # Each backend has its own.
        raise TipiError(f"device {name!r} is not available here; try --device cpu") from error
    return torch.device(name)
