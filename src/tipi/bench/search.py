"""Choosing each method's settings on the tuning shifts, by successive halving.

All of a method's candidates run on the first tuning shift. The better half go on to the next, and
so on, so that the best is scored on them all. The choice follows from the records alone, so an
interrupted search resumes.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from tipi.bench.cell import CellRecord
from tipi.bench.plan import LabelledCell

type Records = Mapping[str, CellRecord]


@dataclass
class Trial:
    """One candidate at one batch size."""

    tuning: list[LabelledCell] = field(default_factory=list)
    reported: list[LabelledCell] = field(default_factory=list)

    def score(self, records: Records, shifts: int | None = None) -> float:
        """Where the classes are uneven, plain accuracy would reward ignoring the rare ones."""
        mix = self.tuning[0].cell.stream.mix
        key = "balanced_accuracy" if mix and len(set(mix.shares)) > 1 else "accuracy"
        return fmean(records[entry.cell.id][key] for entry in self.tuning[:shifts])


@dataclass(frozen=True)
class Standing:
    """How far the search for one method, on one stream of one data entry, has come."""

    method: str
    candidates: int
    tuning: list[LabelledCell]
    """The cells that it has needed so far."""
    best: Trial | None
    """None until all of those have a record."""


def standings(
    entries: list[LabelledCell], records: Records
) -> dict[tuple[str, str], list[Standing]]:
    """By data and stream, the best method first."""
    searches = defaultdict[tuple[str, str, str], dict[tuple[str, int], Trial]](dict)
    for entry in filter(lambda entry: entry.search, entries):
        trials = searches[entry.data, entry.stream, entry.search]
        trial = trials.setdefault((entry.method, entry.cell.batch_size), Trial())
        (trial.tuning if entry.tuning else trial.reported).append(entry)
    found = defaultdict(list)
    for (data, stream, method), trials in searches.items():
        found[data, stream].append(_halve(method, list(trials.values()), records))
    return {
        place: sorted(methods, key=lambda each: -each.best.score(records) if each.best else 1)
        for place, methods in found.items()
    }


def needed(
    entries: list[LabelledCell], records: Records, finalists: int | None
) -> list[LabelledCell]:
    """The cells that the records so far call for, in the plan's order."""
    wanted = []
    for methods in standings(entries, records).values():
        wanted += [entry for each in methods for entry in each.tuning]
        best = [each.best for each in methods if each.best]
        if len(best) == len(methods):
            wanted += [entry for trial in best[:finalists] for entry in trial.reported]
    chosen = set(map(id, wanted))
    return [entry for entry in entries if not entry.search or id(entry) in chosen]


def _halve(method: str, trials: list[Trial], records: Records) -> Standing:
    cells, left = [], trials
    for shift in range(len(trials[0].tuning)):
        cells += [trial.tuning[shift] for trial in left]
        if any(entry.cell.id not in records for entry in cells):
            return Standing(method, len(trials), cells, None)
        left = sorted(left, key=lambda trial: -trial.score(records, shift + 1))
        left = left[: math.ceil(len(left) / 2)]
    return Standing(method, len(trials), cells, left[0])
