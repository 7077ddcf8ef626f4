"""Taking turns: with other threads, with `os.fork`, and with the caller's autograd modes."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


class LockedModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._renew()

    def _renew(self) -> None:
        """Make what a copy or a child process cannot inherit."""
        self._lock = threading.RLock()
        _alive.add(self)

    def _wait(self) -> None:
        """Return once the state holds all that the calls so far have taught."""

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, own_autograd():
            yield

    @contextmanager
    def _caught_up(self) -> Iterator[None]:
        self._wait()  # outside the turn, so that a camera in another thread is not held up
        with self._turn():
            yield

    def __getstate__(self) -> dict[str, Any]:
        with self._caught_up():
            return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._renew()


@contextmanager
def own_autograd() -> Iterator[None]:
    """Step out of the caller's `no_grad`, `inference_mode` and autocast."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


_alive = weakref.WeakSet[LockedModule]()
_forking = threading.local()


def _before_fork() -> None:
    """A child process has no other threads, so none may be in the middle of a step."""
    modules, _forking.locks = list(_alive.copy()), ExitStack()
    for module in modules:
        module._wait()
    for module in modules:
        _forking.locks.enter_context(module._lock)


def _in_child() -> None:
    for module in list(_alive):
        module._renew()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.locks.close(),
        after_in_child=_in_child,
    )
