"""Run the cells of a plan that have no result yet."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

from tipi.bench.cell import Cell
from tipi.bench.local import Failure, Outcome
from tipi.bench.plan import LabelledCell
from tipi.bench.results import Results

Executor = Callable[[Iterable[Cell]], Generator[tuple[Cell, Outcome]]]


def pending(entries: Iterable[LabelledCell], results: Results) -> list[LabelledCell]:
    """One entry for each cell still to run. Entries with other labels may share a cell."""
    return list({e.cell.id: e for e in entries if e.cell.id not in results.records}.values())


def run(
    todo: list[LabelledCell], results: Results, execute: Executor
) -> Iterator[tuple[LabelledCell, Outcome]]:
    """Yield each outcome once it is safely recorded. A failure is not, so it is tried again."""
    if not todo:
        return
    entries = {entry.cell.id: entry for entry in todo}
    with closing(execute(entry.cell for entry in todo)) as outcomes:
        for cell, outcome in outcomes:
            entry = entries[cell.id]
            if not isinstance(outcome, Failure):
                labels = {"data": entry.data, "stream": entry.stream, "method": entry.method}
                results.add({"labels": labels, **outcome})
            yield entry, outcome
