"""Telling a model that cannot do something from a fault in this library, or a lack of memory."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Only CUDA has a type for it. On a CPU or an Apple GPU it is a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc", re.I)


def run_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a forward or backward pass. What this call raises is the model's doing."""
    return function(*args, **kwargs)


@contextmanager
def model_failures(*, catch: bool = True) -> Iterator[list[str]]:
    """Catch an error that the model raises, and list its message. Any other is raised."""
    failures: list[str] = []
    try:
        yield failures
    except torch.OutOfMemoryError, MemoryError:
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [frame for frame in frames if frame.f_globals.get("__name__", "")[:5] == "tipi."]
        from_model = ours[-1].f_code is run_model.__code__
        if not (catch and from_model) or _OUT_OF_MEMORY.search(str(error)):
            raise
        failures.append(f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}")
