"""Draw the manual's two pictures from a run of default/batch-size.toml and default/effort.toml.

python benchmarks/pictures.py runs/default/results.jsonl docs
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tipi.bench.plan import plan
from tipi.bench.suite import load_suite

SUITES = Path(__file__).parent / "default"


def curves(suite, records, place):
    """For each method's name, the mean accuracy at each place."""
    found = defaultdict(lambda: defaultdict(list))
    for entry in plan(load_suite(SUITES / suite)):
        found[entry.cell.method.name][place(entry.cell)].append(records[entry.cell.id]["accuracy"])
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
    records = {r["id"]: r for r in map(json.loads, options.results.read_text().splitlines())}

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
