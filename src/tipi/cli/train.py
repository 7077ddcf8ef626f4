"""`tipi train`: train or fine-tune a source model."""

import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tipi.cli.image_options import BitDepth
from tipi.cli.options import Device, MayDownload

SCRATCH_RATE = 3e-3
FINE_TUNING_RATE = 3e-4


def train(
    model: Annotated[
        str, Argument(help="A built-in architecture to train, or a pretrained model to fine-tune.")
    ],
    data: Annotated[str, Argument(help="A labelled folder, an .npz file or a data set's name.")],
    out: Annotated[Path, Option(help="A new folder, which is then a MODEL for other commands.")],
    weights: Annotated[Path | None, Option(help="A checkpoint for MODEL to start from.")] = None,
    epochs: Annotated[int, Option(help="Passes over the data.")] = 10,
    batch_size: Annotated[int, Option(help="Images per step.")] = 64,
    rate: Annotated[
        float | None,
        Option(
            help="AdamW's peak rate.",
            show_default=f"{SCRATCH_RATE} from scratch, {FINE_TUNING_RATE} to fine-tune",
        ),
    ] = None,
    size: Annotated[
        int | None, Option(help="Image height and width.", show_default="the model's")
    ] = None,
    held_out: Annotated[float, Option(help="The fraction kept aside to measure accuracy.")] = 0.1,
    flip: Annotated[bool, Option("--flip", help="Mirror at random. Not for digits.")] = False,
    bit_depth: BitDepth = None,
    root: Annotated[Path | None, Option(help="Where a named data set's files are.")] = None,
    download: MayDownload = False,
    device: Device = None,
    seed: Annotated[int, Option(help="Fixes the new weights, the split and the order.")] = 0,
) -> None:
    """Train or fine-tune a source model on labelled images."""
    from rich.progress import Progress

    from tipi import models
    from tipi.cli.terminal import console
    from tipi.common.devices import usable_device
    from tipi.common.recall_table import recall_table
    from tipi.data.dataset import read_all
    from tipi.data.datasets import open_dataset
    from tipi.data.official import OFFICIAL
    from tipi.models import folder
    from tipi.models.starting_point import from_scratch, starting_point
    from tipi.models.training import Epoch
    from tipi.predict.source_data import summarise

    if rate is None:
        rate = SCRATCH_RATE if from_scratch(model, weights) else FINE_TUNING_RATE
    settings = models.Training(
        epochs=epochs, batch_size=batch_size, rate=rate, held_out=held_out, flip=flip, seed=seed
    )
    target = usable_device(device)
    folder.check_vacant(out)
    # A named set opens its test images unless told otherwise.
    split = "train" if data in OFFICIAL else None
    dataset = open_dataset(
        data, root=root, split=split, download=download, bit_depth=bit_depth, note=console.print
    )
    start, dataset = starting_point(model, dataset, weights=weights, size=size, seed=seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()  # fail now, not after hours of training

    def report(number: int, epoch: Epoch) -> None:
        accuracy = "not measured" if epoch.accuracy is None else f"{epoch.accuracy:.1%}"
        console.print(f"epoch {number}: loss {epoch.loss:.3f}, held-out accuracy {accuracy}")

    with Progress(console=console, transient=True) as progress:
        for _ in progress.track(read_all(dataset.images), len(dataset), description="checking"):
            pass
        bar = progress.add_task("training")
        history = models.train(
            start.module.to(target),
            dataset,
            start.preprocessing,
            settings,
            on_step=lambda done, total: progress.update(bar, completed=done, total=total),
            on_epoch=report,
        )
    last = history[-1]
    training = {
        "model": model,
        "weights": weights and str(weights),
        "data": data,
        "data_fingerprint": dataset.fingerprint,
        "bit_depth": bit_depth,
        "images": len(dataset),
        "settings": asdict(settings),
        "history": [
            {key: getattr(epoch, key) for key in ("loss", "accuracy", "balanced_accuracy")}
            for epoch in history
        ],
        "recall": last.recall,
        "versions": {name: version(name) for name in ("tipi-tta", "torch")},
    }
    summarise(start, dataset)
    folder.save(start, out, training)
    if last.recall:
        classes = len(set(dataset.labels.tolist()))
        console.print(
            f"held-out balanced accuracy {last.balanced_accuracy:.1%}, "
            f"over {len(last.recall)} of {classes} classes"
        )
        console.print(*recall_table({"held-out": last.recall}, last.images, start.labels), sep="\n")
    console.print(f"saved {out}")
