"""The whole job in miniature: train a digit classifier, let its input drift, and adapt it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from rich.table import Table
from torch import nn

import tipi
from tipi.common.files import replacing
from tipi.data.corruptions import corrupt
from tipi.data.dataset import Pixels
from tipi.data.datasets import open_dataset
from tipi.demo.picture import CREATOR
from tipi.methods import DEFAULT
from tipi.models.preprocessing import Preprocessing
from tipi.models.resnets import resnet
from tipi.models.training import Training, train
from tipi.predict import loop

METHODS = {"source": "Unadapted", "tent": "TENT", DEFAULT: f"Ours ({DEFAULT})"}
# The unadapted line is dashed and on top, so that it shows where another runs along it.
LOOKS: tuple[dict[str, Any], ...] = (
    {"color": "0.25", "linestyle": "--", "zorder": 3},
    {"color": "#E69F00"},
    {"color": "#0072B2"},
)
# No method is told when one stretch gives way to the next, and none is reset.
STRETCHES = ("clean", "brightness", "fog", "contrast")
STRETCH = 300
SEVERITY = 5
WINDOW = 60
PREPROCESSING = Preprocessing((8, 8), mean=(0, 0, 0), std=(1, 1, 1))

Hits = NDArray[np.bool_]
"""Whether each image of the stream was answered rightly."""


def compare(*, seed: int, batch_size: int) -> dict[str, Hits]:
    """Run every method from the same model over the same stream."""
    model = trained_model(seed)
    pixels, labels = drifting_stream(seed)
    inputs = PREPROCESSING.tensor(pixels).split(batch_size)
    batches = list(zip(inputs, torch.from_numpy(labels).split(batch_size), strict=True))
    results = {}
    for method, name in METHODS.items():
        answers = loop.run(tipi.adapt(model, method, preset="digits", seed=seed), batches)
        hits = [answer.probabilities.argmax(1) == truth for answer, truth in answers]
        results[name] = torch.cat(hits).numpy()
    return results


def untrained_model(seed: int) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return resnet(10, "fc", blocks=(1, 1), width=16, projection=True)


def trained_model(seed: int) -> nn.Module:
    model = untrained_model(seed)
    settings = Training(epochs=12, batch_size=32, rate=0.01, held_out=0, seed=seed)
    train(model, open_dataset("digits", split="train"), PREPROCESSING, settings)
    return model


def drifting_stream(seed: int) -> tuple[Pixels, NDArray[np.int64]]:
    """Each stretch draws afresh from the digits that the model was not trained on."""
    digits, rng = open_dataset("digits", split="test"), np.random.default_rng(seed)
    rows = np.stack([rng.choice(len(digits), STRETCH, replace=False) for _ in STRETCHES])
    images = [
        digits.images[row] if name == "clean" else corrupt(digits.images[row], name, SEVERITY, rng)
        for name, stretch in zip(STRETCHES, rows, strict=True)
        for row in stretch.tolist()
    ]
    return np.stack(images), digits.labels[rows.ravel()]


def table(results: dict[str, Hits], title: str) -> Table:
    grid = Table("Method", title=title)
    for heading in (*STRETCHES, "overall"):
        grid.add_column(heading, justify="right")
    for name, hits in results.items():
        parts = (*np.split(hits, len(STRETCHES)), hits)
        grid.add_row(name, *(f"{part.mean():.1%}" for part in parts))
    return grid


def draw(results: dict[str, Hits], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for (name, hits), look in zip(results.items(), LOOKS, strict=True):
        recent = np.convolve(hits, np.full(WINDOW, 100 / WINDOW), "valid")
        axes.plot(np.arange(WINDOW, len(hits) + 1), recent, label=name, **look)
    for index, name in enumerate(STRETCHES):
        axes.axvline(index * STRETCH, color="0.85", zorder=0)
        axes.text((index + 0.5) * STRETCH, 104, name, horizontalalignment="center")
    axes.set(title=title, xlabel="Images seen", ylabel=f"Accuracy on the last {WINDOW} images (%)")
    axes.set(xlim=(0, len(STRETCHES) * STRETCH), ylim=(0, 110))
    axes.legend(loc="lower left")
    with replacing(path) as draft:
        figure.savefig(draft, metadata={"Creator": CREATOR})
