"""Work on several images at once. Pillow, NumPy and SciPy release the interpreter for it."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

_WORKERS = min(os.process_cpu_count() or 1, 8)  # each may hold several float copies of an image


def in_order[T, R](work: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """`map`, only a few items ahead so that results cannot pile up. Closing it ends the threads."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        yield from pool.map(work, items, buffersize=2 * _WORKERS)
