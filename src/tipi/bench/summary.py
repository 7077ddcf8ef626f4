"""Average a suite's results over shifts and seeds. Nothing incomplete is ever averaged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from tipi.bench import metrics
from tipi.bench.cell import CellRecord
from tipi.bench.plan import LabelledCell

Metric = Callable[[list[CellRecord]], float | None]
"""A figure for one seed, from the records of all its shifts and turns."""


def mean_of(key: str, scale: float) -> Metric:
    return lambda records: scale * fmean(record[key] for record in records)


ACCURACY = mean_of("accuracy", 100)
BALANCED = mean_of("balanced_accuracy", 100)
ADAPTED = mean_of("adapted_share", 100)
CALIBRATION = mean_of("calibration_error", 100)
MILLISECONDS = mean_of("seconds_per_image", 1000)


def megabytes(records: list[CellRecord]) -> float | None:
    peaks = [record["peak_memory_bytes"] for record in records]
    return None if None in peaks else max(peaks) / 1e6


def on_shift(shift: str) -> Metric:
    def accuracy(records: list[CellRecord]) -> float:
        found = [record["accuracy_by_shift"] for record in records]
        return 100 * fmean(shifts[shift] for shifts in found if shift in shifts)

    return accuracy


def on_class(label: str) -> Metric:
    def recall(records: list[CellRecord]) -> float | None:
        found = [record["recall"][label] for record in records if label in record["recall"]]
        return 100 * fmean(found) if found else None

    return recall


type Pairs = list[tuple[CellRecord, CellRecord]]
"""A method's records, each beside the unadapted model's on the same stream."""


@dataclass(frozen=True)
class Gain:
    """A paired difference in points, with its standard error over the images."""

    mean: float
    error: float

    @classmethod
    def of(cls, pairs: Pairs, key: str) -> Gain:
        folds = [
            np.subtract(own["jackknife"][key], other["jackknife"][key]) for own, other in pairs
        ]
        mean = fmean(own[key] - other[key] for own, other in pairs)
        return cls(100 * mean, 100 * metrics.standard_error(np.mean(folds, axis=0)))

    @property
    def is_harm(self) -> bool:
        return self.mean < -max(1, 2 * self.error)


@dataclass(frozen=True)
class Estimate:
    """A figure for each seed."""

    values: dict[int, float]

    @property
    def mean(self) -> float:
        return fmean(self.values.values())

    @property
    def spread(self) -> float | None:
        return stdev(self.values.values()) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Group:
    """One method at one batch size: for each seed, the record of each cell, if it has one."""

    seeds: dict[int, list[CellRecord | None]]

    @property
    def runs(self) -> dict[int, list[CellRecord]]:
        """The records by seed; nothing until every cell has one."""
        if not all(all(records) for records in self.seeds.values()):
            return {}
        return {seed: list(filter(None, records)) for seed, records in self.seeds.items()}

    def estimate(self, metric: Metric) -> Estimate | None:
        values = {seed: metric(records) for seed, records in self.runs.items()}
        known = {seed: value for seed, value in values.items() if value is not None}
        return Estimate(known) if values and len(known) == len(values) else None


@dataclass(frozen=True)
class Section:
    """The results on one stream of one data entry."""

    data: str
    stream: str
    shifts: list[str]
    groups: dict[str, dict[int, Group]]
    """By method label, then batch size."""
    unadapted: set[str]
    """The labels of methods that do not adapt, whose accuracy is the same at any batch size."""

    @property
    def batch_sizes(self) -> list[int]:
        return sorted({size for sizes in self.groups.values() for size in sizes})

    def pairs(self, group: Group) -> Pairs:
        """For the seeds that the unadapted model has too."""
        unadapted = {
            seed: records
            for method in sorted(self.unadapted)
            for other in self.groups[method].values()
            for seed, records in other.runs.items()
        }
        runs = ((own, unadapted[seed]) for seed, own in group.runs.items() if seed in unadapted)
        return [pair for run in runs for pair in zip(*run, strict=True)]

    @property
    def rows(self) -> list[tuple[str, int, Group]]:
        """Each method at each of its batch sizes."""
        return [(m, *each) for m, sizes in self.groups.items() for each in sorted(sizes.items())]

    @property
    def compares_batch_sizes(self) -> bool:
        return any(len(sizes) > 1 for sizes in self.groups.values())

    def at(self, batch_size: int) -> dict[str, Group]:
        """The methods that ran at a batch size, and the unadapted model wherever it ran."""
        return {
            method: groups.get(batch_size) or groups[min(groups)]
            for method, groups in self.groups.items()
            if batch_size in groups or method in self.unadapted
        }


def sections(entries: Iterable[LabelledCell], records: Mapping[str, CellRecord]) -> list[Section]:
    parts: dict[tuple[str, str], list[LabelledCell]] = {}
    for entry in entries:
        members = parts.setdefault((entry.data, entry.stream), [])
        if not entry.tuning:
            members.append(entry)
    found = []
    for (data, stream), members in parts.items():
        groups: dict[str, dict[int, Group]] = {}
        for entry in members:
            group = groups.setdefault(entry.method, {}).setdefault(entry.cell.batch_size, Group({}))
            group.seeds.setdefault(entry.cell.seed, []).append(records.get(entry.cell.id))
        shifts = dict.fromkeys(str(shift) for e in members for shift in e.cell.stream.shifts)
        unadapted = {entry.method for entry in members if entry.cell.method.name == "source"}
        found.append(Section(data, stream, list(shifts), groups, unadapted))
    return found
