"""Run cells on a Ray cluster. Each task starts its cell just as a local run does."""

import logging
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from tipi.bench import local
from tipi.bench.cell import Cell
from tipi.bench.local import Failure, Outcome
from tipi.common.errors import TipiError

RETRIES = 2
"""How often a task is started again when its Ray worker or node is lost."""


def execute(
    cells: Iterable[Cell], workers: int | None, address: str
) -> Generator[tuple[Cell, Outcome]]:
    """Yield each cell's outcome as it ends. Without `workers`, fill the cluster."""
    if address == "local":  # Ray would start a cluster, with ports open to the network
        raise TipiError("--ray takes the address of a running cluster; or use --workers alone")
    try:
        import ray
    except ImportError:
        raise TipiError("--ray needs Ray; pip install ray") from None

    waiting = deque(cells)
    running: dict[Any, Cell] = {}
    gpus = int(any(cell.device == "cuda" for cell in waiting))
    ray.init(address, logging_level=logging.ERROR)
    try:
        if gpus and not ray.cluster_resources().get("GPU"):
            raise TipiError("the Ray cluster has no GPU; add one, or use --device cpu")
        # Cells are forked with the first GPU that their worker was given, so it is not reused.
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=gpus, max_retries=RETRIES)(_run_one)
        while waiting or running:
            while waiting and (workers is None or len(running) < workers):
                cell = waiting.popleft()
                running[task.remote(cell)] = cell
            [ready], _ = ray.wait(list(running))
            outcome: Outcome
            try:
                outcome = ray.get(ready)
            except ray.exceptions.RayError as error:
                outcome = Failure(f"Ray could not run it ({type(error).__name__})", str(error))
            yield running.pop(ready), outcome
    finally:
        ray.shutdown()


def _run_one(cell: Cell) -> Outcome:
    [(_, outcome)] = local.execute([cell], workers=1)
    return outcome
