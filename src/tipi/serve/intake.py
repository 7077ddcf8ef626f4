"""The bounded way in: a place in the queue, a body of limited size, and a turn at the model."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from starlette.requests import ClientDisconnect, Request

from tipi.common.errors import TipiError
from tipi.serve.limits import UPLOAD_SECONDS, Limits, Refusal


class Intake:
    """The event loop hands work over, and so stays free to refuse and to answer probes."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.queued = 0
        self.stopping = False
        self._turns: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._decoders = ThreadPoolExecutor(2, "decoder")

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.queued >= self.limits.queue:
            raise Refusal(503, f"the queue of {self.limits.queue} requests is full; retry shortly")
        self.queued += 1
        try:
            yield
        finally:
            self.queued -= 1

    async def body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "the body is compressed; send it without a Content-Encoding")
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    self._check_size(size := size + len(chunk))
                    chunks.append(chunk)
        except TimeoutError as error:
            raise Refusal(408, f"the body took over {UPLOAD_SECONDS} s; send it again") from error
        except ClientDisconnect as error:
            raise TipiError("the body was cut short; send it again") from error
        return b"".join(chunks)

    async def decode[T](self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._decoders.submit(work))

    async def in_turn[T](self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._turns.put((work, future))
        return await asyncio.wrap_future(future)

    def take_turns(self) -> None:
        """Do the model's work on the calling thread, one request at a time, until `close`."""
        for work, future in iter(self._turns.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    if self.stopping:
                        raise Refusal(503, "the server is stopping; retry shortly")
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    def close(self) -> None:
        self._turns.put(None)
        self._decoders.shutdown(cancel_futures=True)

    def _check_size(self, size: int) -> None:
        if size > self.limits.body:
            raise Refusal(
                413, f"the body is over {self.limits.body:,} bytes; send less, or raise --max-body"
            )
