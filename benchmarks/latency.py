"""Latency and accuracy at batch 1, with frames at half the rate that plain inference sustains.

python benchmarks/latency.py IMAGES
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import tipi
from tipi.bench.samples import Sample
from tipi.data.streams import Shift
from tipi.models import load_model


def film(call, frames, labels, interval):
    """Each call's seconds, and the accuracy."""
    seconds, right = [], []
    for frame, label in zip(frames, labels, strict=True):
        start = time.perf_counter()
        right.append(call(frame).argmax().item() == label)
        seconds.append(time.perf_counter() - start)
        time.sleep(max(0, interval - seconds[-1]))
    return np.array(seconds), np.mean(right)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a labelled folder")
    parser.add_argument("--model", default="resnet18.tv_in1k")
    parser.add_argument("--frames", type=int, default=400)
    options = parser.parse_args()
    model = load_model(options.model)
    sample = Sample(str(options.images), None, None, options.frames, crop=False)
    data = sample.load(Shift("gaussian_noise", 3), model)
    order = np.random.default_rng(0).permutation(len(data))
    frames, labels = model.preprocessing.tensor(data.images[order]).split(1), data.labels[order]

    plain = torch.no_grad()(model.module)
    interval = 2 * np.median(film(plain, frames[:50], labels[:50], 0)[0])
    print("| | p50, ms | p99, ms | p99 × plain's p50 | Accuracy |\n|---|---:|---:|---:|---:|")
    usual = None
    for name, call in {
        "Plain inference": plain,
        "Default": tipi.adapt(model.module),
        "`background=True`": tipi.adapt(model.module, background=True),
    }.items():
        seconds, accuracy = film(call, frames, labels, interval)
        p50, p99 = 1000 * np.percentile(seconds, [50, 99])
        usual = usual or p50
        print(f"| {name} | {p50:.0f} | {p99:.0f} | {p99 / usual:.1f} | {100 * accuracy:.1f} |")


if __name__ == "__main__":
    main()
