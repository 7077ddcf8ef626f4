"""Named streams: forks of one adapter, checkpointed to a folder and evicted when idle."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

from torch import Tensor

from tipi import Adapter, Status
from tipi.common.errors import TipiError
from tipi.serve.folder import file_name, stored
from tipi.serve.limits import Refusal

log = logging.getLogger(__name__)


class ServedStream:
    """Its lock orders steps, saves and removal. Its record can be read without waiting for it."""

    def __init__(self, name: str, folder: Path, origin: Adapter) -> None:
        self.name, self.path, self._origin = name, folder / file_name(name), origin
        self._lock = threading.Lock()
        self._adapter: Adapter | None = None
        self._status, self._error = Status(), ""
        self._unsaved = False
        self._used, self._gap = monotonic(), 0.0

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "in_memory": self._adapter is not None,
            "saved": not self._unsaved,
            "error": self._error or None,
            **asdict(self._status),
        }

    def learn(self, x: Tensor, *, afresh: bool) -> Any:
        """Answer a batch. Nothing changes unless it is answered."""
        with self._lock:
            if afresh and not self._adapter and self.path.exists():
                self.read()  # Only a reset or a deletion may remove a file that cannot be resumed.
            adapter = self._origin.fork() if afresh else self._adapter or self.read()
            output = adapter(x)
            if afresh:
                self.path.unlink(missing_ok=True)
            self._hold(adapter)
            return output

    def reset(self) -> None:
        # Removing the checkpoint needs no disk space, and a kill cannot bring the old state back.
        with self._lock:
            self.path.unlink(missing_ok=True)
            self._hold(self._origin.fork())

    def erase(self) -> None:
        """A checkpoint under way ends first, and a later one finds nothing to save."""
        with self._lock:
            self.path.unlink(missing_ok=True)
            self._adapter, self._unsaved = None, False

    def read(self) -> Adapter:
        """The adapter in the checkpoint. A bad file is kept, as it may suit another model."""
        adapter = self._origin.fork()
        try:
            adapter.load(self.path)
        except (TipiError, OSError) as error:
            self._error = f"stream {self.name!r} cannot resume ({error}); reset or delete it"
            log.error("%s", self._error)
            raise Refusal(409, self._error) from error
        self._status, self._error = adapter.status(), ""
        return adapter

    def checkpoint(self, evict_after: float) -> bool:
        """Save any changes, and evict the stream if it is idle. False if it could not be saved."""
        with self._lock:
            if self._adapter and self._unsaved:
                try:
                    self._adapter.save(self.path)
                except Exception as error:  # Whatever it is, the other streams must be saved.
                    self._error = f"stream {self.name!r} could not be saved ({error})"
                    log.error("%s", self._error)
                    return False
                self._unsaved, self._error = False, ""
            # Eviction drops buffered inputs, so a slow but steady stream would never fill a batch.
            if monotonic() - self._used > max(evict_after, 2 * self._gap):
                self._adapter = None
            return True

    def _hold(self, adapter: Adapter) -> None:
        if adapter is not self._adapter:
            self._error = ""
        self._adapter, self._status, self._unsaved = adapter, adapter.status(), True
        now = monotonic()
        self._used, self._gap = now, now - self._used


class Streams:
    """`learn`, `reset` and `delete` are for one thread. The rest may be called from any."""

    def __init__(self, origin: Adapter, folder: Path, *, most: int) -> None:
        self._origin, self._folder, self._most = origin, folder, most
        self._streams = {name: ServedStream(name, folder, origin) for name in stored(folder)}
        self.failed_saves = 0
        for stream in self._streams.values():
            with suppress(Refusal):  # One bad file must not keep the other streams down.
                stream.read()

    def __iter__(self) -> Iterator[ServedStream]:
        return (stream for _, stream in sorted(self._streams.copy().items()))

    def __getitem__(self, name: str) -> ServedStream:
        if stream := self._streams.get(name):
            return stream
        raise Refusal(404, f"there is no stream {name!r}; GET /streams lists them")

    def admit(self, name: str) -> ServedStream:
        """The named stream, or a new one that is not yet counted, if there is room."""
        stream = self._streams.get(name) or ServedStream(name, self._folder, self._origin)
        if name not in self._streams and len(self._streams) >= self._most:
            raise Refusal(
                429, f"the limit of {self._most} streams is met; delete one, or raise --max-streams"
            )
        return stream

    def learn(self, name: str, x: Tensor, *, first: bool = False, last: bool = False) -> Any:
        stream = self.admit(name)
        if stream.path.exists():  # It may have been moved here from another server.
            self._streams[name] = stream
        output = stream.learn(x, afresh=first or name not in self._streams)
        self._streams[name] = stream
        if last:
            self.delete(name)
        return output

    def reset(self, name: str) -> dict[str, Any]:
        self[name].reset()
        return self[name].record()

    def delete(self, name: str) -> None:
        self[name].erase()
        del self._streams[name]

    def checkpoint(self, evict_after: float) -> int:
        """Return how many streams could not be saved. They stay in memory."""
        failures = sum(not stream.checkpoint(evict_after) for stream in self)
        self.failed_saves += failures
        return failures

    @contextmanager
    def checkpointing(self, *, every: float, evict_after: float) -> Iterator[None]:
        """Checkpoint at intervals, and once more at the end."""
        stop = threading.Event()

        def repeat() -> None:
            while not stop.wait(min(every, evict_after)):
                # A thread that ends takes its OpenMP team with it; see `Server.run`.
                once = threading.Thread(target=self.checkpoint, args=(evict_after,))
                once.start()
                once.join()

        thread = threading.Thread(target=repeat, name="checkpoints")
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            if failures := self.checkpoint(evict_after):
                raise TipiError(
                    f"{failures} streams could not be saved, and will resume from their earlier "
                    f"checkpoints; check the space in {self._folder}"
                )
