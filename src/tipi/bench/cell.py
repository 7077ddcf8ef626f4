"""One cell of a benchmark: one method on one stream, at one batch size, with one seed."""

import json
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from inspect import isfunction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tipi.bench import metrics
from tipi.bench.code import code_fingerprint
from tipi.bench.footage import Footage, StreamSettings
from tipi.bench.samples import Sample, digest
from tipi.bench.syntax import Reference
from tipi.common.errors import TipiError
from tipi.common.imports import is_reference
from tipi.data.dataset import Dataset
from tipi.data.datasets import CORRUPTED
from tipi.data.streams import Shift
from tipi.methods import METHODS, Method
from tipi.models import Pretrained, fingerprint, load_model
from tipi.predict import loop

CellRecord = dict[str, Any]
"""A line of results.jsonl."""

_PROBES = 50
"""How many answers are compared with the unadapted model's, to see how long a method adapted."""
_BUILT_IN = {kind.__name__ for kind in METHODS.values() if kind.__module__.startswith("tipi.")}


@dataclass(frozen=True)
class Contents:
    """Fingerprints of what a cell's names and paths stand for."""

    model: str
    data: list[str]
    """One for each of the stream's shifts."""
    source_data: str | None
    model_code: str
    method_code: str
    harness_code: str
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
        # A setting of a user's method may be a function, whose code `contents` covers.
        options = json.dumps(asdict(self.method), default=_without_addresses)
        return {
            "method": {"name": self.method.name, **json.loads(options)},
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
    # A layer's repr leaves out some of its settings, such as the number of attention heads.
    numbers = [
        {k: v for k, v in vars(layer).items() if isinstance(v, int | float) and k[0] != "_"}
        for layer in model.module.modules()
    ]
    return digest(
        [fingerprint(model.module), _without_addresses(model.module), numbers, model.task]
    )


def _without_addresses(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def model_code(name: str, model: Pretrained) -> str:
    """Of its factory, its layers' classes, and the functions that those hold."""
    layers = list(model.module.modules())
    roots: set[object] = {*map(type, layers)}
    roots |= {value for layer in layers for value in vars(layer).values() if isfunction(value)}
    if is_reference(name):
        module, _, function = name.partition(":")
        roots.add(Reference(module, (function,)))
    return _code(roots)


def method_code(kind: type[Method]) -> str:
    return _code([kind])


def harness_code() -> str:
    """Of all that `measure` runs for every method: the adapter, the loop and the readers."""
    return _code([measure])


def _code(roots: Iterable[object]) -> str:
    return code_fingerprint(roots, choices=_BUILT_IN)


def measure(cell: Cell) -> CellRecord:
    """Run a cell. It needs a process of its own, whose threads and seed it sets."""
    torch.set_num_threads(1)  # sums round differently for each number of threads
    torch.backends.cudnn.allow_tf32 = False
    model = load_model(cell.model, cell.weights)
    data = {shift: cell.data.load(shift, model) for shift in cell.stream.shifts}
    clean = cell.source_data.load(Shift(), model) if cell.source_data else None
    found = Contents(
        model_fingerprint(model),
        [dataset.fingerprint for dataset in data.values()],
        clean.fingerprint if clean else None,
        model_code(cell.model, model),
        method_code(type(cell.method)),
        harness_code(),
    )
    if changed := [key for key, value in vars(found).items() if value != vars(cell.contents)[key]]:
        raise TipiError(
            f"not the same as when the run began: {', '.join(changed)}; run again, and see that "
            "every machine has the same files, code and versions"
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
    device, source_data = torch.device(cell.device), None
    afresh = cell.stream.frames > 1 and cell.data.source not in CORRUPTED
    scenery = cell.data.load(Shift(), model) if afresh else None
    footage = Footage(cell.stream, data, model.preprocessing, cell.seed, scenery)
    if clean:
        source = Footage(StreamSettings(), {Shift(): clean}, model.preprocessing, cell.seed)
        source_data = (x.to(device) for x, _ in source.batches(cell.batch_size))
    confidence, guesses = np.zeros(len(footage)), np.zeros(len(footage), np.int64)
    slices = np.array_split(np.flatnonzero(footage.scored), _PROBES)
    probes = {int(part[len(part) // 2]): torch.empty(0) for part in slices if len(part)}
    seconds = 0.0

    torch.manual_seed(cell.seed)
    model.module.to(device)
    memory = metrics.PeakMemory(device)
    adapter = loop.adapt_pretrained(
        model,
        cell.method,
        seed=cell.seed,
        source_data=source_data,
        bfloat16=False,  # or a cell would have another result on another kind of CPU
    )
    batches = ((x.to(device), part) for x, part in footage.batches(cell.batch_size))
    for answer, part in loop.run(adapter, batches):
        confidence[part], guesses[part] = (t.numpy() for t in answer.probabilities.max(dim=1))
        rows = enumerate(answer.probabilities, part.start)
        probes |= {moment: row for moment, row in rows if moment in probes}
        seconds += answer.seconds
        memory.update()

    # A row of NaN is no answer: wrong, with no confidence.
    scored = footage.scored
    correct = ((guesses == footage.labels) & (confidence > 0))[scored]
    shifts, confidence = footage.shifts[scored], np.nan_to_num(confidence[scored])
    unadapted = loop.probabilities(
        loop.adapt_pretrained(model, "source"), footage.inputs([*probes])
    )
    return {
        "images": len(correct),
        **metrics.scores(footage.labels[scored], correct, footage.rows[scored]),
        "accuracy_by_shift": {
            str(shift): float(correct[shifts == number].mean()) for number, shift in enumerate(data)
        },
        "accuracy_over_time": metrics.over_time(correct),
        "calibration_error": metrics.calibration_error(confidence, correct),
        "adapted_share": metrics.share_changed(torch.stack([*probes.values()]), unadapted),
        "seconds_per_image": seconds / len(footage),
        "peak_memory_bytes": memory.bytes,
        "status": asdict(adapter.status()),
    }
