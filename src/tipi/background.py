"""An adapter for real time: a call costs one forward pass, and a thread does the learning."""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from torch import Tensor

from tipi.adapter import Adapter
from tipi.network.call import Call
from tipi.network.rows import answer_rows, finite_rows
from tipi.storage import State

_BACKLOG = 16  # samples that may wait, or one batch if that is larger


def _give_way() -> None:
    if sys.platform == "linux":  # only there does a thread have a priority of its own
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


@dataclass
class _Learner:
    """A twin that does the learning, and its work. A reset, a load or a move abandons it."""

    twin: Adapter
    waiting: deque[Call] = field(default_factory=deque)
    job: Future[None] | None = None
    thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "tipi", _give_way)
    )

    def start(self) -> None:
        calls, self.waiting = self.waiting, deque()
        self.job = self.thread.submit(_feed, self.twin, calls)


def _feed(twin: Adapter, calls: deque[Call]) -> None:
    for call in calls:
        call.apply(partial(Adapter.forward, twin))


class BackgroundAdapter(Adapter):
    """Made by `tipi.adapt(model, background=True)`. Its answers depend on timing."""

    _learner: _Learner | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._turn():
            self._collect()
            call = self.network.admit(Call.of(args, kwargs))
            good = finite_rows(call.x)
            output = answer_rows(self.network, call, good, self._predict_and_offer)
            self._count(samples=len(call), skipped={"non-finite input": int((~good).sum())})
            return output

    def _predict_and_offer(self, call: Call) -> Any:
        output = self._predict(call)
        if self._learner is None:
            self._learner = _Learner(self.fork())
        waiting = self._learner.waiting
        waiting.append(call)
        while len(waiting) > 1 and sum(map(len, waiting)) > _BACKLOG:
            self._count(skipped={"learning fell behind": len(waiting.popleft())})
        if self._learner.job is None:
            self._learner.start()
        return output

    def _collect(self) -> None:
        """Take over what the twin has learned, or raise its error, if it is between jobs."""
        learner = self._learner
        if learner is None or learner.job is None or not learner.job.done():
            return
        job, learner.job = learner.job, None
        job.result()
        learned, own = learner.twin._snapshot(), self._status
        super()._restore(State(learned.tensors, learned.memory, own))
        self._count(
            batches=learned.status.batches - own.batches,
            updates=learned.status.updates - own.updates,
            skipped=Counter(learned.status.skipped) - Counter(own.skipped),
        )

    def _restore(self, state: State) -> None:
        self._learner = None
        super()._restore(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._turn():
            self._learner = None
            return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_learner": None}
