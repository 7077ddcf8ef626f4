"""An adapter for real time: a call costs one forward pass, and a thread does the learning."""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from tipi.core.adapter import Adapter
from tipi.core.storage import File, State
from tipi.network.call import Call

_BACKLOG = 16  # samples that may wait, or one batch if that is larger


def _give_way() -> None:
    if sys.platform == "linux":  # only there does a thread have a priority of its own
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class _Learner:
    """A twin that learns in a thread. A reset, a load or a move abandons it."""

    def __init__(self, twin: Adapter) -> None:
        self._twin, self._thread = twin, ThreadPoolExecutor(1, "tipi", _give_way)
        self._lock, self._waiting = threading.Lock(), deque[Call]()
        self.job: Future[None] | None = None
        """Done once every call that was offered so far is dealt with."""
        # The thread leaves the latest of each here, for the adapter to take.
        self.learned, self.errors = deque[State](maxlen=1), deque[Exception](maxlen=1)

    def offer(self, call: Call) -> int:
        """Return how many older samples were dropped to make room."""
        with self._lock:
            if not self._waiting:
                self.job = self._thread.submit(self._work)
            self._waiting.append(call)
            dropped = 0
            while len(self._waiting) > 1 and sum(map(len, self._waiting)) > _BACKLOG:
                dropped += len(self._waiting.popleft())
            return dropped

    def _work(self) -> None:
        with self._lock:
            calls, self._waiting = self._waiting, deque()
        for call in calls:
            try:
                self._twin._answer(call, self._twin._learn)
            except Exception as error:
                self._twin._count(skipped={"learning failed": len(call)})
                self.errors.append(error)
        self.learned.append(self._twin._snapshot())


class BackgroundAdapter(Adapter):
    """Made by `tipi.adapt(model, background=True)`. Its answers depend on timing."""

    _learner: _Learner | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn():
            self._collect()
            learner = self._learner = self._learner or _Learner(self.fork())
            if learner.errors:
                raise learner.errors.pop()

            def respond(call: Call, before: State) -> Any:
                output = self._predict(call)
                self._count(skipped={"learning fell behind": learner.offer(call)})
                return output

            return self._answer(Call.of(args, kwargs), respond)

    def reset(self) -> None:
        with self._turn():
            super().reset()
            self._learner = None

    def load(self, path: File) -> None:
        with self._turn():
            super().load(path)
            self._learner = None

    def _collect(self) -> None:
        """Take over what the twin has learned so far."""
        if self._learner and self._learner.learned:
            learned, own = self._learner.learned.pop(), self._status
            self._restore(replace(learned, status=own))
            self._count(
                batches=learned.status.batches - own.batches,
                updates=learned.status.updates - own.updates,
                skipped=Counter(learned.status.skipped) - Counter(own.skipped),
            )

    @contextmanager
    def _caught_up(self) -> Iterator[None]:
        # The wait is outside the turn, so that a camera in another thread is not held up.
        if (learner := self._learner) and learner.job:
            learner.job.result()
        with self._turn():
            self._collect()
            yield

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._caught_up():
            self._learner = None
            return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_learner": None}
