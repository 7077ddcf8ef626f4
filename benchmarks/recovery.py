"""How soon the default method follows a shift, and gets over an accident, on CIFAR-10.

    python benchmarks/recovery.py cifar10_test.npz cifar10_resnet20.safetensors

Each trial breaks in at another point of a window, and the accuracies are pooled over the trials.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import tipi
from tipi.data.corruptions import corrupted
from tipi.models import load_model

SHIFTS = ("shot_noise", "defocus_blur", "contrast", "pixelate")
TRIALS = 12
DELAY = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("weights", type=Path)
    options = parser.parse_args()
    model, data = load_model("cifar10-resnet20", options.weights), np.load(options.images)
    pixels, labels = data["images"][:3000], torch.from_numpy(data["labels"][:3000])
    tensor, source = model.preprocessing.tensor, tipi.adapt(model.module, "source")
    clean = tensor(pixels)

    def accuracy(adapter, x, rows):
        return 100 * (adapter(x[rows]).argmax(1) == labels[rows]).double().mean().item()

    print(f"| Shift | Unadapted | Samples 0 to {DELAY} | The next {DELAY} | After 1,000 |")
    print("|---|---:|---:|---:|---:|")
    accidents = {}
    for shift in SHIFTS:
        x = tensor(corrupted(pixels, shift, 5))
        # The same images are scored by a fresh adapter, and by one that has long met the shift.
        settled = tipi.adapt(model.module)
        settled(x[2000:])
        trials = []
        for trial in range(TRIALS):
            adapter = tipi.adapt(model.module)
            adapter(clean[2000 : 2160 + 5 * trial])
            first, then = torch.arange(2 * DELAY).add(2 * DELAY * trial).chunk(2)
            turns = [(source, then), (adapter, first), (adapter, then), (settled.fork(), then)]
            trials.append([accuracy(who, x, rows) for who, rows in turns])
        print(f"| {shift} |", " | ".join(f"{a:.1f}" for a in np.mean(trials, 0)), "|", flush=True)

        noise = 0.02 * torch.randn(200, *x.shape[1:], generator=torch.Generator().manual_seed(0))
        black = tensor(np.zeros_like(pixels[:200]))
        for name, accident in {
            "None": x[:0],
            "64 images in 0..255": 255 * x[2000:2064],
            "200 black frames": black,
            "200 frozen frames": x[-1].expand_as(black),
            "200 black frames with sensor noise": black + noise,
            "200 frozen frames with sensor noise": x[-1] + noise,
        }.items():
            adapter = settled.fork()
            adapter(torch.cat([accident, x[:DELAY]]))
            accidents.setdefault(name, []).append(accuracy(adapter, x, slice(DELAY, DELAY + 256)))

    print(f"\n| Accident | Accuracy from {DELAY} samples after it |\n|---|---:|")
    for name, scores in accidents.items():
        print(f"| {name} | {np.mean(scores):.1f} |")


if __name__ == "__main__":
    main()
