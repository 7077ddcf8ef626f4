"""The report's figures, as images that can be embedded in a page."""

import base64
import io
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, StrMethodFormatter

from tipi.bench import summary
from tipi.bench.cell import CellRecord
from tipi.bench.metrics import TIME_SLICES
from tipi.bench.summary import Metric, Section

Style = dict[str, Any]


def styles(sections: list[Section]) -> dict[str, Style]:
    """One look for each method, throughout the page."""
    looks = zip(cycle(f"C{n}" for n in (0, 1, 2, 3, 4, 5, 6, 8, 9)), cycle("osD^vPX"))
    found: dict[str, Style] = {}
    for section in sections:
        for method in section.groups:
            if method not in found:
                colour, marker = ("0.35", "x") if method in section.unadapted else next(looks)
                line = "--" if method in section.unadapted else "-"
                found[method] = {"color": colour, "marker": marker, "linestyle": line}
    return found


def draw(section: Section, styles: dict[str, Style]) -> dict[str, str]:
    """Each figure's address, by its caption. None is drawn that would have only one point."""
    finished = [next(iter(group.runs.values())) for _, _, group in section.rows if group.runs]
    if not finished:
        return {}
    styles = {method: styles[method] for method in section.groups}
    # Labels are users' text, never formulas. A fixed salt gives the same page for the same results.
    with mpl.rc_context({"text.parse_math": False, "svg.hashsalt": "tipi", "svg.fonttype": "none"}):
        figures = {}
        if any(sum(bool(g.runs) for g in sizes.values()) > 1 for sizes in section.groups.values()):
            caption = "Accuracy and calibration against batch size"
            figures[caption] = _against_batch_size(section, styles)
        if len(finished) > 1:
            figures["Accuracy against cost"] = _against_cost(section, styles)
        if len(finished[0][0]["accuracy_over_time"]) > 1:
            figures["Accuracy over time"] = _over_time(section, styles)
        return {caption: _embed(figure, styles) for caption, figure in figures.items()}


def _panels(count: int) -> tuple[Figure, Iterator[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = Figure(figsize=(11, 3.2 * rows + 0.6), layout="constrained")
    return figure, (figure.add_subplot(rows, columns, index + 1) for index in range(count))


def _against_batch_size(section: Section, styles: dict[str, Style]) -> Figure:
    figure, (accuracy, calibration) = _panels(2)
    _against(accuracy, section, styles, None, summary.ACCURACY)
    _against(calibration, section, styles, None, summary.CALIBRATION)
    accuracy.set(xlabel="Batch size", ylabel="Accuracy (%)")
    calibration.set(xlabel="Batch size", ylabel="Calibration error (%)")
    return figure


def _against_cost(section: Section, styles: dict[str, Style]) -> Figure:
    figure, (cost,) = _panels(1)
    _against(cost, section, styles, summary.MILLISECONDS, summary.ACCURACY)
    cost.set(xlabel="Time per image (ms), a point per batch size", ylabel="Accuracy (%)")
    return figure


def _against(
    axes: Axes, section: Section, styles: dict[str, Style], x: Metric | None, y: Metric
) -> None:
    """Plot `y` against `x`, or against the batch size."""
    for method, groups in section.groups.items():
        points = []
        for size, group in sorted(groups.items()):
            if height := group.estimate(y):
                across = group.estimate(x) if x else None
                points.append((across.mean if across else size, height.mean, height.spread or 0))
        if points:
            xs, ys, spreads = zip(*points, strict=True)
            axes.errorbar(xs, ys, spreads, markersize=5, linewidth=1.2, **styles[method])
            if method in section.unadapted:
                axes.axhline(np.mean(ys), color=styles[method]["color"], linestyle="--", lw=1.2)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if x:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_xticks(section.batch_sizes)


def _over_time(section: Section, styles: dict[str, Style]) -> Figure:
    parts = {"": {method: group for method, _, group in section.rows}}
    if section.compares_batch_sizes:
        parts = {f"Batch {size}": section.at(size) for size in section.batch_sizes}
    figure, panels = _panels(len(parts))
    for (title, groups), axes in zip(parts.items(), panels, strict=True):
        if axes is not figure.axes[0]:
            axes.sharey(figure.axes[0])
        for method, group in groups.items():
            if runs := list(group.runs.values()):
                curves = 100 * np.array(
                    [np.mean([_curve(record) for record in run], axis=0) for run in runs]
                )
                middle, count = curves.mean(axis=0), curves.shape[1]
                seen = (np.arange(count) + 0.5) / count * runs[0][0]["images"]
                axes.plot(seen, middle, lw=1.2, markevery=8, markersize=4, **styles[method])
                if len(runs) > 1:
                    spread, colour = curves.std(axis=0, ddof=1), styles[method]["color"]
                    axes.fill_between(
                        seen, middle - spread, middle + spread, color=colour, alpha=0.12, lw=0
                    )
        axes.set(title=title, xlabel="Images seen", ylabel="Accuracy (%)")
    return figure


def _curve(record: CellRecord) -> list[float]:
    """A stream of few images has fewer slices, and the turns of a stream may differ in length."""
    slices = record["accuracy_over_time"]
    return [slices[n * len(slices) // TIME_SLICES] for n in range(TIME_SLICES)]


def _embed(figure: Figure, styles: dict[str, Style]) -> str:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], **style) for style in styles.values()]
    columns = max(1, min(6, 120 // (max(map(len, styles)) + 8)))
    figure.legend(handles, list(styles), loc="outside lower center", ncols=columns, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
