"""From a suite's data entry and streams to cells."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache, partial

import numpy as np
import torch

from tipi.bench.cell import (
    Cell,
    Contents,
    harness_code,
    method_code,
    model_code,
    model_fingerprint,
)
from tipi.bench.footage import StreamSettings
from tipi.bench.samples import Sample, generated
from tipi.bench.suite import DataEntry, DataSource, MethodEntry, StreamEntry
from tipi.common.errors import TipiError
from tipi.data.class_mix import ClassMix, long_tail
from tipi.data.dataset import Dataset
from tipi.data.datasets import CORRUPTED
from tipi.data.streams import Schedule, Shift, streams
from tipi.methods import Method
from tipi.models import Pretrained
from tipi.predict import loop

MOST_TURNS = 10
"""Unless a stream says how many turns it takes."""


class CellFactory:
    """Makes the cells of one data entry. It checks and fingerprints the images once."""

    def __init__(
        self, data: DataEntry, model: Pretrained, device: str, download: bool, wants_source: bool
    ) -> None:
        self._data, self._model, self._device, self._download = data, model, device, download
        self._outputs = _count_classes(model)
        self._method_code: Callable[..., str] = cache(method_code)
        self._contents = partial(
            Contents,
            model_fingerprint(model),
            model_code=model_code(data.model, model),
            harness_code=harness_code(),
        )
        self._sample = replace(_sample(data, data.crop), classes=tuple(data.classes or ()))
        self._datasets: dict[Shift, Dataset] = {}
        self._source: tuple[Sample | None, str | None] = None, None
        if data.source_data and wants_source:
            self._source = _source_data(data.source_data, self._sample, model, download)

    def streams(self, order: StreamEntry, schedule: Schedule) -> list[list[StreamSettings]]:
        """For each of the schedule's streams, its turns."""
        same = order.model_dump(include={field.name for field in fields(StreamSettings)})
        return [
            [StreamSettings(phases, **same, mix=mix) for mix in self._mixes(order, phases[0][0])]
            for phases in streams(schedule, self._data.corruptions, self._data.severities)
        ]

    def cell(
        self, entry: MethodEntry, method: Method, stream: StreamSettings, batch_size: int, seed: int
    ) -> Cell:
        source, source_fingerprint = self._source if entry.source_data else (None, None)
        return Cell(
            method=method,
            model=self._data.model,
            weights=self._data.weights,
            data=self._sample,
            source_data=source,
            stream=stream,
            batch_size=batch_size,
            seed=seed,
            device=self._device,
            contents=self._contents(
                [self._dataset(shift).fingerprint for shift in stream.shifts],
                source_fingerprint,
                method_code=self._method_code(type(method)),
            ),
        )

    def _mixes(self, order: StreamEntry, shift: Shift) -> list[ClassMix | None]:
        if not (order.classes or order.is_uneven):
            return [None]
        present = len(np.unique(self._dataset(shift).labels))
        shares = order.shares or long_tail(order.classes or present, order.imbalance or 1)
        if len(shares) > present:
            raise TipiError(
                f"stream {order.label!r} needs {len(shares)} classes, and the images have {present}"
            )
        turns = min(order.turns or MOST_TURNS, present)
        return [ClassMix(tuple(shares), turn * present // turns) for turn in range(turns)]

    def _dataset(self, shift: Shift) -> Dataset:
        """Its labels and its fingerprint are those under the shift. Its images need not be."""
        if shift not in self._datasets:
            self._datasets[shift] = self._open(shift)
        return self._datasets[shift]

    def _open(self, shift: Shift) -> Dataset:
        source, model = self._data.source, self._model
        if shift.corruption and source not in CORRUPTED:
            clean = self._dataset(Shift())
            return replace(clean, fingerprint=generated(clean.fingerprint))
        if not shift.corruption and source in CORRUPTED:
            raise TipiError(f"{source} has no clean images; remove the clean stream")
        whole = self._sample.read(shift, download=self._download)
        dataset = self._sample.prepare(whole, model)
        # A sample may miss the one label that shows the classes to be numbered from 1.
        if (highest := (dataset if model.labels else whole).labels.max()) >= self._outputs:
            raise TipiError(
                f"the data has label {highest} but the model has {self._outputs} classes; "
                "number the labels from 0, or choose a model trained on these classes"
            )
        return dataset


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
