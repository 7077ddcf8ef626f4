"""An adapter for real time: a call costs one forward pass, and a thread does the learning."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tipi.core.adapter import Adapter
from tipi.core.inputs import ModelInputs
from tipi.core.state import AdapterState

_BACKLOG = 16  # samples that may wait, or one batch if that is larger


def _give_way() -> None:
    if sys.platform == "linux":  # only there does a thread have a priority of its own
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class _Worker:
    """A twin that learns in a thread. A reset, a load or a move abandons it."""

    def __init__(self, twin: Adapter) -> None:
        self._twin, self._thread = twin, ThreadPoolExecutor(1, "tipi", _give_way)
        self._lock, self._waiting = threading.Lock(), deque[ModelInputs]()
        self.job: Future[None] | None = None
        """Done once every call that was offered so far is dealt with."""
        self.collected = twin._state.counts
        """The twin's counts when its state was last taken."""
        # The thread leaves the latest of each here, for the adapter to take.
        self.learned, self.errors = deque[AdapterState](maxlen=1), deque[Exception](maxlen=1)

    def offer(self, inputs: ModelInputs) -> int:
        """Return how many older samples were dropped to make room."""
        with self._lock:
            if not self._waiting:
                self.job = self._thread.submit(self._work)
            self._waiting.append(inputs)
            dropped = 0
            while len(self._waiting) > 1 and sum(map(len, self._waiting)) > _BACKLOG:
                dropped += len(self._waiting.popleft())
            return dropped

    def _work(self) -> None:
        with self._lock:
            calls, self._waiting = self._waiting, deque()
        with (twin := self._twin)._turn():
            for inputs in calls:
                try:
                    with twin._transaction():
                        twin._learn(inputs)
                except Exception as error:  # the next call raises it
                    twin._count(skipped={"learning failed": len(inputs)})
                    self.errors.append(error)
            self.learned.append(twin._snapshot())


class BackgroundAdapter(Adapter):
    """Made by `tipi.adapt(model, background=True)`. Its answers depend on timing."""

    _worker: _Worker | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn():
            worker = self._worker = self._worker or _Worker(self.fork())
            if worker.errors:
                raise worker.errors.pop()

            def respond(inputs: ModelInputs) -> Any:
                output = self._predict(inputs)
                self._count(skipped={"learning fell behind": worker.offer(inputs)})
                return output

            return self._respond(self._admit(args, kwargs), respond)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with super()._turn():
            self._collect()
            yield

    def _collect(self) -> None:
        """Take over what the twin has learned so far."""
        if (worker := self._worker) and worker.learned:
            state = worker.learned.pop()
            counts, worker.collected = state.counts - worker.collected, state.counts
            self._restore(replace(state, counts=self._state.counts + counts))

    def _wait(self) -> None:
        if (worker := self._worker) and worker.job:
            worker.job.result()

    def _start_over(self, state: AdapterState) -> None:
        super()._start_over(state)
        self._worker = None

    def _renew(self) -> None:
        super()._renew()
        with self._turn():
            self._worker = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_worker": None}
