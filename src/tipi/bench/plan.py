"""Turn a suite into its cells, finding every mistake that can be found before one runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from tipi.bench.cell import (
    Cell,
    Contents,
    StreamSettings,
    harness_code,
    method_code,
    model_code,
    model_fingerprint,
)
from tipi.bench.samples import Sample, generated
from tipi.bench.suite import DataEntry, DataSource, MethodEntry, Suite
from tipi.common.errors import TipiError
from tipi.data.datasets import CORRUPTED
from tipi.data.streams import Shift, streams
from tipi.methods import Method, configure, find_method
from tipi.models import Pretrained, load_model
from tipi.predict import loop


@dataclass(frozen=True)
class LabelledCell:
    """A cell, and the labels under which the report shows it."""

    data: str
    stream: str
    method: str
    cell: Cell

    def __str__(self) -> str:
        shifts = self.cell.stream.shifts
        shift = f", {shifts[0]}" if len(shifts) == 1 and shifts[0].corruption else ""
        where = f"{self.data} ({self.stream}{shift})"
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
    # Methods are checked for all the data first, as models and data sets are slow to open.
    methods = [_configure(suite, data) for data in suite.data]
    entries: dict[tuple[str, ...], LabelledCell] = {}
    for data, configured in zip(suite.data, methods, strict=True):
        with _about(f"data {data.label!r}"):
            for entry in _entries(suite, data, configured, device, download):
                entries[entry.data, entry.stream, entry.method, entry.cell.id] = entry
    return list(entries.values())


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except TipiError as error:
        raise TipiError(f"{subject}: {error}") from None


def _configure(suite: Suite, data: DataEntry) -> list[tuple[MethodEntry, Method]]:
    configured, labelled = [], dict[str, tuple[Method, bool]]()
    for entry in suite.methods:
        if entry.data and data.label not in entry.data:
            continue
        with _about(f"method {entry.label!r} on data {data.label!r}"):
            method = configure(entry.name, **{"preset": data.preset, **entry.options})
            meaning = method, entry.source_data
            if labelled.setdefault(entry.label, meaning) != meaning:
                raise TipiError("two entries share this label but not their settings; relabel one")
            if entry.source_data and not method.takes_source_data:
                raise TipiError(f"{method.name} does not use source_data; leave it out")
            if entry.source_data and not data.source_data:
                raise TipiError("there is no source_data to give it; add some to the data entry")
        configured.append((entry, method))
    return configured


def _entries(
    suite: Suite,
    data: DataEntry,
    methods: list[tuple[MethodEntry, Method]],
    device: str,
    download: bool,
) -> Iterator[LabelledCell]:
    if not methods:
        return
    model = _open_model(data.model, data.weights)
    weights, classes = model_fingerprint(model), _count_classes(model)
    contents = partial(
        Contents, weights, model_code=model_code(data.model, model), harness_code=harness_code()
    )
    sample = replace(_sample(data, data.crop), classes=tuple(data.classes or ()))

    @cache
    def fingerprint(shift: Shift) -> str:
        if shift.corruption and data.source not in CORRUPTED:
            return generated(fingerprint(Shift()))
        if not shift.corruption and data.source in CORRUPTED:
            raise TipiError(f"{data.source} has no clean images; remove the clean stream")
        whole = sample.read(shift, download=download)
        dataset = sample.prepare(whole, model)
        # A sample may miss the one label that shows the classes to be numbered from 1.
        if (highest := (dataset if model.labels else whole).labels.max()) >= classes:
            raise TipiError(
                f"the data has label {highest} but the model has {classes} classes; "
                "number the labels from 0, or choose a model trained on these classes"
            )
        return dataset.fingerprint

    clean, clean_fingerprint = None, None
    if data.source_data and any(entry.source_data for entry, _ in methods):
        clean, clean_fingerprint = _source_data(data.source_data, sample, model, download)
    for order, (entry, method) in product(suite.streams, methods):
        if entry.streams and order.label not in entry.streams:
            continue
        code = method_code(type(method))
        for seed, batch_size, phases in product(
            entry.seeds or suite.seeds,
            entry.batch_sizes or suite.batch_sizes,
            streams(order.kind, data.corruptions, data.severities),
        ):
            stream = StreamSettings(phases, order.order, order.concentration, order.passes)
            cell = Cell(
                method=method,
                model=data.model,
                weights=data.weights,
                data=sample,
                source_data=clean if entry.source_data else None,
                stream=stream,
                batch_size=batch_size,
                seed=seed,
                device=device,
                contents=contents(
                    [fingerprint(shift) for shift in stream.shifts],
                    clean_fingerprint if entry.source_data else None,
                    method_code=code,
                ),
            )
            yield LabelledCell(data.label, order.label, entry.label, cell)


def _open_model(name: str, weights: Path | None) -> Pretrained:
    """Load a model on one thread, so that a factory which computes its weights repeats itself."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return load_model(name, weights)
    finally:
        torch.set_num_threads(threads)


def _count_classes(model: Pretrained) -> int:
    blank = torch.zeros(1, len(model.preprocessing.mean), *model.preprocessing.size)
    [(answer, _)] = loop.run(loop.adapt_pretrained(model, "source"), [(blank, None)])
    return answer.probabilities.shape[1]


def _sample(source: DataSource, crop: bool) -> Sample:
    return Sample(source.source, source.root, source.split, source.limit, crop, source.bit_depth)


def _source_data(
    source: DataSource, evaluated: Sample, model: Pretrained, download: bool
) -> tuple[Sample, str]:
    """Clean images and their fingerprint. None of them is also evaluated."""
    sample = _sample(source, evaluated.crop)
    whole = sample.read(Shift(), download=download)
    if evaluated.source not in CORRUPTED and (
        whole.fingerprint == evaluated.read(Shift(), download=download).fingerprint
    ):
        sample = replace(sample, skip=evaluated.limit or len(whole))
        if sample.skip >= len(whole):
            raise TipiError(
                f"all {len(whole)} images are evaluated, so none is left for source_data; "
                "set a lower limit, or name other images"
            )
    return sample, sample.prepare(whole, model).fingerprint
