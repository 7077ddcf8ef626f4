"""Test-time adaptation for PyTorch: `adapter = tipi.adapt(model)`, then call it as the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tipi.common.errors import TipiError

if TYPE_CHECKING:
    from tipi import methods
    from tipi.core.adapter import Adapter
    from tipi.core.entry import adapt
    from tipi.core.status import Status

__all__ = ["Adapter", "Status", "TipiError", "adapt", "methods"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `tipi --help` does not need it.
    if name == "methods":
        return import_module("tipi.methods")
    if name in __all__:
        return getattr(
            import_module("tipi.core.entry" if name == "adapt" else "tipi.core.adapter"), name
        )
    raise AttributeError(f"module 'tipi' has no attribute {name!r}")
