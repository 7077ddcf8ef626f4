"""Work on several images at once. Pillow, NumPy and SciPy release the interpreter for it."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_WORKERS = min(os.cpu_count() or 1, 8)  # each may hold several floating-point copies of an image


def in_order(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map`, only a few items ahead so that results cannot pile up. Closing it ends the threads."""
    pool, coming = ThreadPoolExecutor(_WORKERS), deque[Future[R]]()
    try:
        for item in items:
            coming.append(pool.submit(work, item))
            if len(coming) > 2 * _WORKERS:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)
    finally:
        pool.shutdown(cancel_futures=True)
