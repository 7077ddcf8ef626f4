"""The bounded way in: a place in the queue, a body of limited size, and a turn at the model."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from tipi.errors import TipiError
from tipi.serve.limits import UPLOAD_SECONDS, Limits, Refusal

T = TypeVar("T")


class Intake:
    """Used from the event loop alone, which stays free to refuse and to answer probes."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.queued = 0
        # Torch spreads one step over every core, and each step at once would hold its activations.
        self._model = ThreadPoolExecutor(1, "model")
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

    async def decode(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._decoders.submit(work))

    async def in_turn(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._model.submit(work))

    def close(self) -> None:
        """Finish the step under way, and drop those that are waiting."""
        for pool in (self._decoders, self._model):
            pool.shutdown(cancel_futures=True)

    def _check_size(self, size: int) -> None:
        if size > self.limits.body:
            raise Refusal(
                413, f"the body is over {self.limits.body:,} bytes; send less, or raise --max-body"
            )
