"""The report's tables, as plain text that either format can escape and lay out."""

from dataclasses import dataclass
from statistics import fmean

from tipi.bench import summary
from tipi.bench.search import Records, Standing
from tipi.bench.summary import Estimate, Gain, Group, Metric, Section

NOT_RUN = "–"
INCOMPLETE = "incomplete"
_MOST_CLASSES = 20  # that a table has a column for


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]


def results(section: Section) -> list[ReportTable]:
    """The main tables, in their order."""
    tables = [*by_shift(section), gains(section), *by_class(section)]
    return [*tables, *([accuracy(section)] if section.compares_batch_sizes else [])]


def gains(section: Section) -> ReportTable:
    rows = []
    for method, size, group in section.rows:
        pairs = [] if method in section.unadapted else section.pairs(group)
        streams = [Gain.of([pair], "balanced_accuracy") for pair in pairs]
        rows.append(
            [
                *(method, str(size)),
                *(_figure(group, summary.ACCURACY), _gain(pairs, "accuracy")),
                *(_figure(group, summary.BALANCED), _gain(pairs, "balanced_accuracy")),
                f"{min(each.mean for each in streams):+.1f}" if pairs else NOT_RUN,
                f"{sum(each.is_harm for each in streams)} of {len(streams)}" if pairs else NOT_RUN,
                _figure(group, summary.ADAPTED, 0),
            ]
        )
    header = ["Method", "Batch", "Accuracy", "Gain", "Balanced accuracy", "Gain"]
    return ReportTable(
        "Gain over the unadapted model (points, ± the standard error)",
        [*header, "Worst stream", "Streams harmed", "Adapting (% of the stream)"],
        rows,
    )


def searches(standings: list[Standing], records: Records) -> list[ReportTable]:
    rows = []
    for each in standings:
        found = [INCOMPLETE] * 3
        if best := each.best:
            entry, score = best.tuning[0], 100 * best.score(records)
            found = [entry.method, str(entry.cell.batch_size), f"{score:.1f}"]
        rows.append([each.method, str(each.candidates), *found])
    header = ["Method", "Candidates", "The best", "Batch", "Score"]
    return [ReportTable("The search, on the tuning shifts", header, rows)] if rows else []


def accuracy(section: Section) -> ReportTable:
    """The paper's layout: methods by batch size, with their average."""
    sizes = section.batch_sizes
    rows = [
        [
            method,
            *(_figure(groups.get(size), summary.ACCURACY) for size in sizes),
            _average(section, method),
        ]
        for method, groups in section.groups.items()
    ]
    return ReportTable("Accuracy (%) by batch size", ["Method", *map(str, sizes), "Average"], rows)


def costs(section: Section) -> ReportTable:
    rows = [
        [
            *(method, str(size), _figure(group, summary.CALIBRATION)),
            *(_figure(group, summary.MILLISECONDS, 2), _figure(group, summary.megabytes, 0)),
        ]
        for method, size, group in section.rows
    ]
    header = ["Calibration error (%)", "Time per image (ms)", "Peak memory on any shift (MB)"]
    return ReportTable("Calibration and cost", ["Method", "Batch", *header], rows)


def by_shift(section: Section) -> list[ReportTable]:
    columns = {shift: summary.on_shift(shift) for shift in section.shifts}
    table = _by_method(section, "Accuracy (%) by shift", columns | {"All": summary.ACCURACY})
    return [table] if len(columns) > 1 else []


def by_class(section: Section) -> list[ReportTable]:
    runs = (run for _, _, group in section.rows for run in group.runs.values())
    classes = sorted({label for run in runs for each in run for label in each["recall"]}, key=int)
    if not 1 < len(classes) <= _MOST_CLASSES:
        return []
    return [_by_method(section, "Recall (%) by class", {c: summary.on_class(c) for c in classes})]


def _by_method(section: Section, title: str, columns: dict[str, Metric]) -> ReportTable:
    rows = [
        [method, str(size), *(_figure(group, metric) for metric in columns.values())]
        for method, size, group in section.rows
    ]
    return ReportTable(title, ["Method", "Batch", *columns], rows)


def _gain(pairs: summary.Pairs, key: str) -> str:
    if not pairs:
        return NOT_RUN
    gain = Gain.of(pairs, key)
    return f"{gain.mean:+.1f} ± {gain.error:.1f}"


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
