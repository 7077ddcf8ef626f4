"""The report's tables, as plain text that either format can escape and lay out."""

from dataclasses import dataclass
from statistics import fmean

from tipi.bench import summary
from tipi.bench.summary import Estimate, Group, Metric, Section

NOT_RUN = "–"
INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]


def accuracy(section: Section) -> ReportTable:
    """The paper's layout: methods by batch size, with their average."""
    table = by_batch_size(section, "Accuracy (%) by batch size", summary.ACCURACY)
    if len(section.batch_sizes) == 1:
        return table
    rows = [[*row, _average(section, row[0])] for row in table.rows]
    return ReportTable(table.title, [*table.header, "Average"], rows)


def costs(section: Section) -> list[ReportTable]:
    return [
        by_batch_size(section, "Calibration error (%) by batch size", summary.CALIBRATION),
        by_batch_size(section, "Time per image (ms) by batch size", summary.MILLISECONDS, 2),
        by_batch_size(section, "Peak memory on any shift (MB) by batch size", summary.megabytes, 0),
    ]


def by_batch_size(section: Section, title: str, metric: Metric, digits: int = 1) -> ReportTable:
    rows = [
        [method, *(_figure(groups.get(size), metric, digits) for size in section.batch_sizes)]
        for method, groups in section.groups.items()
    ]
    return ReportTable(title, ["Method", *map(str, section.batch_sizes)], rows)


def by_shift(section: Section) -> list[ReportTable]:
    """A table for each batch size, where there are several shifts."""
    tables = []
    for size in section.batch_sizes if len(section.shifts) > 1 else []:
        groups = section.at(size)
        metrics = {shift: summary.on_shift(shift) for shift in section.shifts}
        rows = [
            [name, *(_figure(group, metric) for group in groups.values())]
            for name, metric in (metrics | {"All": summary.ACCURACY}).items()
        ]
        tables.append(
            ReportTable(f"Accuracy (%) by shift at batch {size}", ["Shift", *groups], rows)
        )
    return tables


def _figure(group: Group | None, metric: Metric, digits: int = 1) -> str:
    if group and not group.runs:
        return INCOMPLETE
    estimate = group.estimate(metric) if group else None
    return _text(estimate, digits) if estimate else NOT_RUN


def _text(estimate: Estimate, digits: int = 1) -> str:
    spread = "" if estimate.spread is None else f" ± {estimate.spread:.{digits}f}"
    return f"{estimate.mean:.{digits}f}{spread}"


def _average(section: Section, method: str) -> str:
    groups = section.groups[method]
    if len(groups) < len(section.batch_sizes) and method not in section.unadapted:
        return NOT_RUN
    estimates = [e for group in groups.values() if (e := group.estimate(summary.ACCURACY))]
    if len(estimates) < len(groups):
        return INCOMPLETE
    seeds = estimates[0].values.keys()
    if any(estimate.values.keys() != seeds for estimate in estimates):
        return f"{fmean(estimate.mean for estimate in estimates):.1f}"
    return _text(Estimate({seed: fmean(e.values[seed] for e in estimates) for seed in seeds}))
