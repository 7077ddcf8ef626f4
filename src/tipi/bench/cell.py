"""One cell of a benchmark: one method on one stream, at one batch size, with one seed."""

import platform
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tipi
from tipi.bench import metrics
from tipi.bench.samples import Sample, digest
from tipi.common.errors import TipiError
from tipi.data.dataset import Dataset, Indices
from tipi.data.streams import Order, Phases, Shift, play
from tipi.methods import Method
from tipi.models import Pretrained, fingerprint, load_model
from tipi.predict import loop

CellRecord = dict[str, Any]
"""A line of results.jsonl."""


@dataclass(frozen=True)
class StreamSettings:
    phases: Phases
    order: Order
    concentration: float | None
    passes: int

    @property
    def shifts(self) -> list[Shift]:
        return list(dict.fromkeys(shift for phase in self.phases for shift in phase))


@dataclass(frozen=True)
class Contents:
    """Fingerprints of what a cell's names and paths stand for."""

    model: str
    data: list[str]
    """One for each of the stream's shifts."""
    source_data: str | None
    tipi: str = version("tipi-tta")
    torch: str = str(torch.__version__)


@dataclass(frozen=True)
class Cell:
    method: Method
    model: str
    weights: Path | None
    data: Sample
    source_data: Sample | None
    stream: StreamSettings
    batch_size: int
    seed: int
    device: str
    contents: Contents

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that can change the answer, and nothing else."""
        return {
            "method": {"name": self.method.name, **asdict(self.method)},
            "stream": asdict(self.stream),
            "batch_size": self.batch_size,
            "seed": self.seed,
            "device": torch.device(self.device).type,
            "contents": asdict(self.contents),
        }

    @cached_property
    def id(self) -> str:
        return digest(self.settings)


def model_fingerprint(model: Pretrained) -> str:
    """Of the weights and the layers, as another activation changes the answer too."""
    layers = re.sub(r" at 0x\w+", "", repr(model.module))
    return digest([fingerprint(model.module), layers])


def measure(cell: Cell) -> CellRecord:
    """Run a cell. It needs a process of its own, whose threads and seed it sets."""
    torch.set_num_threads(1)  # sums round differently for each number of threads
    model = load_model(cell.model, cell.weights)
    data = {shift: cell.data.load(shift, model) for shift in cell.stream.shifts}
    clean = cell.source_data.load(Shift(), model) if cell.source_data else None
    found = Contents(
        model_fingerprint(model),
        [dataset.fingerprint for dataset in data.values()],
        clean.fingerprint if clean else None,
    )
    if changed := [key for key, value in vars(found).items() if value != vars(cell.contents)[key]]:
        raise TipiError(
            f"not the same as when the run began: {', '.join(changed)}; run again, and see that "
            "every machine has the same files and versions"
        )
    return {
        "id": cell.id,
        "settings": cell.settings,
        **_evaluate(cell, model, data, clean),
        "preprocessing": {**asdict(model.preprocessing), "crop": cell.data.crop},
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("tipi-tta", "torch", "timm", "numpy", "pillow")},
        },
    }


def _evaluate(
    cell: Cell, model: Pretrained, data: dict[Shift, Dataset], clean: Dataset | None
) -> CellRecord:
    device, stream = torch.device(cell.device), cell.stream

    def batches(
        datasets: list[Dataset], shifts: Indices, rows: Indices
    ) -> Iterator[tuple[torch.Tensor, Indices]]:
        for start in range(0, len(rows), cell.batch_size):
            part = slice(start, start + cell.batch_size)
            moments = [(datasets[s], int(r)) for s, r in zip(shifts[part], rows[part], strict=True)]
            pixels = np.stack([dataset.images[row] for dataset, row in moments])
            labels = np.array([dataset.labels[row] for dataset, row in moments])
            yield model.preprocessing.tensor(pixels).to(device), labels

    shifts, rows = play(
        stream.phases,
        {shift: dataset.labels for shift, dataset in data.items()},
        order=stream.order,
        concentration=stream.concentration,
        passes=stream.passes,
        seed=cell.seed,
    )
    source_data = None
    if clean:
        order = play(((Shift(),),), {Shift(): clean.labels}, seed=cell.seed)
        source_data = (images for images, _ in batches([clean], *order))
    confidence, correct = np.zeros(len(rows)), np.zeros(len(rows), bool)
    seconds, seen = 0.0, 0

    torch.manual_seed(cell.seed)
    module = model.module.to(device)
    memory = metrics.PeakMemory(device)
    adapter = tipi.adapt(
        module,
        cell.method,
        seed=cell.seed,
        normalization=(model.preprocessing.mean, model.preprocessing.std),
        source_data=source_data,
        bfloat16=False,  # or a cell would have another result on another kind of CPU
    )
    for answer, labels in loop.run(adapter, batches(list(data.values()), shifts, rows)):
        best, guesses = (part.numpy() for part in answer.probabilities.max(dim=1))
        part = slice(seen, seen := seen + len(labels))
        # A row of NaN is no answer: wrong, with no confidence.
        confidence[part], correct[part] = np.nan_to_num(best), (guesses == labels) & (best > 0)
        seconds += answer.seconds
        memory.update()
    return {
        "images": seen,
        "accuracy": float(correct.mean()),
        "accuracy_by_shift": {
            str(shift): float(correct[shifts == number].mean()) for number, shift in enumerate(data)
        },
        "accuracy_over_time": metrics.over_time(correct),
        "calibration_error": metrics.calibration_error(confidence, correct),
        "seconds_per_image": seconds / seen,
        "peak_memory_bytes": memory.bytes,
        "status": asdict(adapter.status()),
    }
