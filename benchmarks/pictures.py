"""Draw the manual's two pictures from the default method's records.

python benchmarks/pictures.py benchmarks/default/results.jsonl docs
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tipi.bench.plan import plan
from tipi.bench.suite import load_suite
from tipi.models import load_model

SUITES = Path(__file__).parent / "default"


def holds(whole, part):
    """Whether nested dictionaries agree on every key that both have."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(holds(whole[key], part[key]) for key in whole.keys() & part.keys())
    return whole == part


def latest(records, cell):
    """The last record of this experiment. Its id would also ask for today's code."""
    settings = {key: value for key, value in cell.settings.items() if key != "contents"}
    fit = asdict(preprocessing(cell.model, cell.weights))
    wanted = {"settings": settings, "images": cell.data.limit, "preprocessing": fit}
    wanted = json.loads(json.dumps(wanted))  # a record has lists for tuples
    return next(record for record in reversed(records) if holds(record, wanted))


@cache
def preprocessing(model, weights):
    return load_model(model, weights).preprocessing


def curves(suite, records, place):
    """For each method's name, the mean accuracy at each place."""
    found = defaultdict(lambda: defaultdict(list))
    for entry in plan(load_suite(SUITES / suite)):
        cell = entry.cell
        found[cell.method.name][place(cell)].append(latest(records, cell)["accuracy"])
    return {
        name: {x: 100 * np.mean(points[x]) for x in sorted(points)}
        for name, points in found.items()
    }


def draw(lines, **labels):
    axes = Figure(figsize=(6, 3.2), layout="constrained").add_subplot(ylabel="Accuracy (%)")
    [unadapted] = lines.pop("source").values()
    for name, points in sorted(lines.items(), reverse=True):
        axes.plot(list(points), list(points.values()), "o-", label=name)
    axes.axhline(unadapted, color="0.35", linestyle="--", label="unadapted")
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    return axes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    records = list(map(json.loads, options.results.read_text().splitlines()))

    lines = curves("batch-size.toml", records, lambda cell: cell.batch_size)
    axes = draw(lines, title="ResNet-20 on corrupted CIFAR-10", xlabel="Batch size", xscale="log")
    sizes = sorted({size for points in lines.values() for size in points})
    axes.set_xticks(sizes, map(str, sizes))
    axes.figure.savefig(options.out / "batch-size.png", dpi=120)

    lines = curves("effort.toml", records, lambda cell: getattr(cell.method, "effort", 0))
    axes = draw(lines, title="ResNet-18 on low-contrast photos", xlabel="effort")
    axes.figure.savefig(options.out / "effort.png", dpi=120)


if __name__ == "__main__":
    main()
