"""Run each cell in a fresh process, so that none inherits another's state, memory or crash."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from tipi.bench.cell import Cell, CellRecord, measure

# Imported once, by the process that cells are forked from. Each takes longer than a small cell.
PRELOAD = [__name__, "timm", "sklearn.datasets", "tipi.bench.smoke", "tipi.bench.preload"]


@dataclass(frozen=True)
class Failure:
    reason: str
    details: str = ""


Outcome = CellRecord | Failure


def execute(cells: Iterable[Cell], workers: int) -> Generator[tuple[Cell, Outcome]]:
    """Yield each cell's outcome as it ends. Closing the generator stops the cells under way."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    waiting = deque(cells)
    running: dict[Connection, tuple[Cell, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                cell = waiting.popleft()
                receiver, sender = context.Pipe(duplex=False)
                with sender:
                    worker = context.Process(target=_work, args=(cell, sender))
                    worker.start()
                running[receiver] = cell, worker
            for ready in cast(list[Connection], wait(list(running))):
                cell, process = running.pop(ready)
                yield cell, _collect(ready, process)
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _collect(receiver: Connection, process: BaseProcess) -> Outcome:
    with receiver:
        try:
            outcome: Outcome | None = receiver.recv()
        except EOFError, OSError:
            outcome = None
    process.join()
    hint = " (out of memory?)" if process.exitcode == -signal.SIGKILL else ""
    return outcome or Failure(f"its process died with exit code {process.exitcode}{hint}")


def _work(cell: Cell, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the run's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        sender.send(measure(cell))
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        sender.send(Failure(reason, traceback.format_exc()))


def _exit_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
