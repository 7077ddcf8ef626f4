"""What the default method gains and loses on shifted streams of few classes, on CIFAR.

    python benchmarks/narrow.py cifar10-resnet32 cifar10_resnet32.safetensors cifar10_test.npz

A stream is harmed if it loses more than one point, and more than two paired standard errors.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import tipi
from tipi.data.corruptions import corrupted
from tipi.models import load_model

SHIFTS = ("shot_noise", "defocus_blur", "zoom_blur", "snow", "brightness", "elastic_transform")
IMAGES, LENGTH = 4000, 400


def streams(labels, rng):
    """Each stream's kind, and its rows. A class with few images is replayed."""
    classes = np.unique(labels)
    chosen = {
        "One": rng.permutation(classes)[:10],
        "Two": [rng.choice(classes, 2, replace=False) for _ in range(10)],
        "Five": [rng.choice(classes, 5, replace=False) for _ in range(4)],
    }
    for kind, subsets in chosen.items():
        for subset in subsets:
            yield kind, np.resize(rng.permutation(np.isin(labels, subset).nonzero()[0]), LENGTH)
    yield "All, sorted", np.argsort(rng.permutation(classes)[labels[: IMAGES // 2]], kind="stable")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("weights", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--shifts", nargs="+", default=SHIFTS)
    options = parser.parse_args()
    model, data = load_model(options.model, options.weights), np.load(options.images)
    pixels, labels = data["images"][:IMAGES], data["labels"][:IMAGES]

    def hits(method, x, truth):
        adapter = tipi.adapt(model.module, method)
        answers = torch.cat([adapter(batch) for batch in x.split(100)])
        return 100.0 * (answers.argmax(1).numpy() == truth)

    results, rng = defaultdict(list), np.random.default_rng(0)
    for shift in options.shifts:
        x = model.preprocessing.tensor(corrupted(pixels, shift, 5))
        unadapted = hits("source", x, labels)
        for kind, rows in streams(labels, rng):
            gains = hits("tipi-stream", x[rows], labels[rows]) - unadapted[rows]
            results[kind].append((gains.mean(), max(1, 2 * gains.std() / np.sqrt(len(gains)))))

    print(
        "| Classes | Streams | Mean gain | Harmed | Worst | Best |\n|---|---:|---:|---:|---:|---:|"
    )
    for kind, found in results.items():
        gains, limits = np.transpose(found)
        figures = f"{gains.mean():.1f} | {(gains < -limits).sum()} | {min(gains):.1f}"
        print(f"| {kind} | {len(gains)} | {figures} | {max(gains):.1f} |")


if __name__ == "__main__":
    main()
