"""`tipi predict`: adapt and predict over images, arrays or video."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tipi.errors import TipiError


def predict(
    model: Annotated[
        str, Argument(help="A timm or Hugging Face name, a folder, or package.module:factory.")
    ],
    inputs: Annotated[
        list[Path], Argument(metavar="input", help="Folders, images, .npy, .npz or video.")
    ],
    out: Annotated[
        Path | None, Option(help="A .jsonl or .csv file.", show_default="JSONL to stdout")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing --out.")] = False,
    labels: Annotated[
        Path | None, Option(help="A CSV of files and labels, or a .npy for an array.")
    ] = None,
    weights: Annotated[Path | None, Option(help="A checkpoint for MODEL.")] = None,
    method: Annotated[
        str | None, Option(help="How to adapt; `source` does not.", show_default="the library's")
    ] = None,
    preset: Annotated[str | None, Option(help="The paper's settings for a data set.")] = None,
    batch_size: Annotated[int, Option(help="Images per step.")] = 16,
    crop: Annotated[bool, Option(help="Crop the centre, or resize the whole image.")] = True,
    shuffle: Annotated[
        bool | None,
        Option(help="Feed images in a seeded random order.", show_default="if in several folders"),
    ] = None,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda:1.", show_default="cuda if present")
    ] = None,
    seed: Annotated[int, Option(help="Fixes the order and the method's randomness.")] = 0,
) -> None:
    """Classify images while the model adapts to them. Given labels, report accuracy."""
    from rich.progress import MofNCompleteColumn, Progress

    from tipi.cli.terminal import console
    from tipi.prediction.inputs import open_inputs
    from tipi.prediction.rows import check_destination, write_rows

    if batch_size < 1:
        raise TipiError(f"--batch-size is {batch_size}; give 1 or more")
    if not 0 <= seed < 2**63:
        raise TipiError(f"--seed is {seed}; give a number from 0 to 2**63 - 1")
    sources = open_inputs(inputs, labels)
    if out:
        tables = [folder / "labels.csv" for folder in inputs]
        check_destination(out, overwrite=overwrite, keep=[*inputs, *tables, labels, weights])

    # Importing torch takes seconds, which the mistakes above should not wait for.
    from tipi import methods
    from tipi.devices import usable_device
    from tipi.models import load_model
    from tipi.prediction.batches import batches
    from tipi.prediction.feeds import plan
    from tipi.prediction.predictor import Predictor

    settings = methods.configure(method or methods.DEFAULT, preset)
    target = usable_device(device)
    pretrained = load_model(model, weights)
    predictor = Predictor(pretrained, settings, device=target, seed=seed)

    failures: list[str] = []

    def failed(reason: str) -> None:
        failures.append(reason)
        console.print(f"failed: {reason}")

    feeds = [
        plan(each, predictor.names, pretrained.ids, shuffle=shuffle, seed=seed, note=console.print)
        for each in sources
    ]
    stream = batches(feeds, pretrained.preprocessing, size=batch_size, crop=crop, failed=failed)
    counts = [source.count for source in sources]
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        redirect_stdout=False,
        disable=not out and sys.stdout.isatty(),  # The rows would tear through the bar.
    ) as progress:
        total = sum(filter(None, counts)) if all(counts) else None
        rows = progress.track(predictor.rows(stream, failed), total, description=settings.name)
        write_rows(rows, out, overwrite=overwrite)
    console.print(*predictor.summary(), sep="\n")
    if failures:
        console.print(f"{len(failures)} failed, as listed above")
        raise typer.Exit(1)
