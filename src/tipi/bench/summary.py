"""Average a suite's results over shifts and seeds. Nothing incomplete is ever averaged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from tipi.bench.cell import CellRecord
from tipi.bench.plan import LabelledCell

Metric = Callable[[list[CellRecord]], float | None]
"""A figure for one seed, from the records of all its shifts."""


def mean_of(key: str, scale: float) -> Metric:
    return lambda records: scale * fmean(record[key] for record in records)


ACCURACY = mean_of("accuracy", 100)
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
        parts.setdefault((entry.data, entry.stream), []).append(entry)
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
