"""Turn a suite into its cells, finding every mistake that can be found before one runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tipi.bench.cell import (
    Cell,
)
from tipi.bench.factory import CellFactory
from tipi.bench.suite import DataEntry, MethodEntry, Suite
from tipi.common.errors import TipiError
from tipi.methods import Method, configure, find_method
from tipi.models import Pretrained, load_model


@dataclass(frozen=True)
class LabelledCell:
    """A cell, and the labels under which the report shows it."""

    data: str
    stream: str
    method: str
    cell: Cell
    search: str = ""
    """If this is one of a search's candidates, the label of the method that is searched."""
    tuning: bool = False
    """Whether the cell is run to choose among the candidates, and not to be reported."""

    def __str__(self) -> str:
        shifts = self.cell.stream.shifts
        shift = f", {shifts[0]}" if len(shifts) == 1 and shifts[0].corruption else ""
        turn = f", turn {mix.turn}" if (mix := self.cell.stream.mix) else ""
        where = f"{self.data} ({self.stream}{shift}{turn}{', tuning' * self.tuning})"
        return f"{self.method} on {where}, batch {self.cell.batch_size}, seed {self.cell.seed}"


def with_options(suite: Suite, options: Mapping[str, Any]) -> Suite:
    """The suite, with each option given to all of its methods that have such a setting."""
    entries, unused = [], set(options)
    for entry in suite.methods:
        with _about(f"method {entry.label!r}"):
            settings = {field.name for field in fields(find_method(entry.name))}
        own = {key: value for key, value in options.items() if key in settings}
        unused -= own.keys()
        entries.append(entry.with_options(own))
    if unused:
        raise TipiError(f"no method of the suite has the option {', '.join(sorted(unused))}")
    return suite.model_copy(update={"methods": entries})


def plan(suite: Suite, *, device: str = "cpu", download: bool = False) -> list[LabelledCell]:
    """Every cell that may be needed. Of a search's, `search.needed` says which are."""
    # Methods are checked for all the data first, as models and data sets are slow to open.
    methods = [_configure(suite, data) for data in suite.data]
    entries: dict[tuple[str, ...], LabelledCell] = {}
    for data, configured in zip(suite.data, methods, strict=True):
        with _about(f"data {data.label!r}"):
            for entry in _entries(suite, data, configured, device, download):
                entries[str(entry), entry.cell.id] = entry
    return list(entries.values())


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except TipiError as error:
        raise TipiError(f"{subject}: {error}") from None


class Candidate(NamedTuple):
    """A method's entry, with one value for each setting that it searches."""

    entry: MethodEntry
    method: Method
    search: str


def _configure(suite: Suite, data: DataEntry) -> list[Candidate]:
    configured, labelled = [], dict[str, tuple[Method, bool, str]]()
    for whole in suite.methods:
        if whole.data and data.label not in whole.data:
            continue
        search = "" if whole.search is None else whole.label
        for entry in whole.candidates():
            with _about(f"method {entry.label!r} on data {data.label!r}"):
                method = configure(entry.name, **{"preset": data.preset, **entry.options})
                meaning = method, entry.source_data, search
                if labelled.setdefault(entry.label, meaning) != meaning:
                    raise TipiError(
                        "two entries share this label but not their settings; relabel one"
                    )
                if entry.source_data and not method.takes_source_data:
                    raise TipiError(f"{method.name} does not use source_data; leave it out")
                if entry.source_data and not data.source_data:
                    raise TipiError(
                        "there is no source_data to give it; add some to the data entry"
                    )
                if search and not data.tuning:
                    raise TipiError("there is nothing to search on; add tuning to the data entry")
            configured.append(Candidate(entry, method, search))
    return configured


def _entries(
    suite: Suite, data: DataEntry, methods: list[Candidate], device: str, download: bool
) -> Iterator[LabelledCell]:
    if not methods:
        return
    model = _open_model(data.model, data.weights)
    wants_source = any(each.entry.source_data for each in methods)
    reported = CellFactory(data, model, device, download, wants_source)
    tuning = data.tuning and CellFactory(
        data.for_tuning(data.tuning), model, device, download, wants_source
    )
    for order, (entry, method, search) in product(suite.streams, methods):
        if any(each.streams and order.label not in each.streams for each in (entry, data)):
            continue
        labelled = partial(LabelledCell, data.label, order.label, entry.label, search=search)
        seeds, sizes = entry.seeds or suite.seeds, entry.batch_sizes or suite.batch_sizes
        if search and tuning:
            # Each shift gets another turn, which cancels luck at no cost.
            shifts = tuning.streams(order, "reset" if order.kind == "clean" else order.kind)
            rounds = [turns[n * len(turns) // len(shifts)] for n, turns in enumerate(shifts)]
            for size, stream in product(sizes, rounds):
                yield labelled(tuning.cell(entry, method, stream, size, seeds[0]), tuning=True)
        for seed, size, stream in product(
            seeds, sizes, chain(*reported.streams(order, order.kind))
        ):
            yield labelled(reported.cell(entry, method, stream, size, seed))


def _open_model(name: str, weights: Path | None) -> Pretrained:
    """Load a model on one thread, so that a factory which computes its weights repeats itself."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return load_model(name, weights)
    finally:
        torch.set_num_threads(threads)
