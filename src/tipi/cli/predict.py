"""`tipi predict`: adapt and predict over images, arrays or video."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tipi.cli.image_options import BitDepth
from tipi.cli.options import (
    Device,
    MethodName,
    Model,
    Overwrite,
    Preset,
    Settings,
    SourceImages,
    Weights,
    parse_settings,
)
from tipi.common.errors import TipiError


def predict(
    model: Model,
    inputs: Annotated[
        list[Path], Argument(metavar="input", help="Folders, images, .npy, .npz or video.")
    ],
    out: Annotated[
        Path | None, Option(help="A .jsonl or .csv file.", show_default="JSONL to stdout")
    ] = None,
    overwrite: Overwrite = False,
    state: Annotated[
        Path | None, Option(help="Save what is learned here, and go on from it. Needs --out.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Keep buffered inputs in --state too, to resume bit for bit.")
    ] = False,
    labels: Annotated[
        Path | None,
        Option(help="A CSV that labels files or a video's frames, or a .npy for an array."),
    ] = None,
    weights: Weights = None,
    method: MethodName = None,
    preset: Preset = None,
    options: Settings = None,
    source_data: SourceImages = None,
    batch_size: Annotated[int, Option(help="Images per step.")] = 16,
    crop: Annotated[bool, Option(help="Crop the centre, or resize the whole image.")] = True,
    bit_depth: BitDepth = None,
    shuffle: Annotated[
        bool | None,
        Option(help="Feed images in a seeded random order.", show_default="if in several folders"),
    ] = None,
    device: Device = None,
    seed: Annotated[int, Option(help="Fixes the order and the method's randomness.")] = 0,
) -> None:
    """Classify images while the model adapts to them. Given labels, report accuracy."""
    from rich.progress import MofNCompleteColumn, Progress

    from tipi.cli.terminal import console
    from tipi.common.files import check_vacant
    from tipi.common.special_files import check_regular
    from tipi.predict.inputs import InputImage, open_inputs
    from tipi.predict.rows import Row, check_destination, claimed, write_rows

    chosen = {"preset": preset} | parse_settings(options)
    if batch_size < 1:
        raise TipiError(f"--batch-size is {batch_size}; give 1 or more")
    if not 0 <= seed < 2**63:
        raise TipiError(f"--seed is {seed}; give a number from 0 to 2**63 - 1")
    if state and not out:
        raise TipiError("--state needs --out, to tell which rows are written; name a file")
    if state and state.is_dir():
        raise TipiError(f"--state {state} is a folder; name a file")
    if state:
        check_regular(state)
    if exact and not state:
        raise TipiError("--exact is about the saved state; give --state too")
    sources = open_inputs(inputs, labels, bit_depth=bit_depth, note=console.print)
    if out:
        tables = [folder / "labels.csv" for folder in inputs]
        check_destination(out, keep=[*inputs, *tables, labels, weights, state, source_data])
        if not (state and state.exists()):  # a state may have the file to continue
            check_vacant(out, overwrite=overwrite)

    # Importing torch takes seconds, which the mistakes above should not wait for.
    from tipi import methods
    from tipi.common.devices import usable_device
    from tipi.models import load_model
    from tipi.predict.batches import batches
    from tipi.predict.feeds import plan
    from tipi.predict.journal import Journal
    from tipi.predict.predictor import Predictor
    from tipi.predict.source_data import source_batches

    settings = methods.configure(method or methods.DEFAULT, **chosen)
    target = usable_device(device)
    pretrained = load_model(model, weights)
    clean = source_batches(source_data, pretrained.preprocessing, bit_depth, crop=crop)
    predictor = Predictor(pretrained, settings, device=target, seed=seed, source_data=clean)

    failures: list[str] = []

    def failed(reason: str) -> None:
        failures.append(reason)
        console.print(f"failed: {reason}")

    feeds = [
        plan(each, predictor.names, pretrained.ids, shuffle=shuffle, seed=seed, note=console.print)
        for each in sources
    ]
    counts = [source.count for source in sources]
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        redirect_stdout=False,
        disable=not out and sys.stdout.isatty(),  # The rows would tear through the bar.
    )
    task = progress.add_task(
        settings.name, total=sum(filter(None, counts)) if all(counts) else None
    )

    def answers(unseen: Callable[[InputImage], bool]) -> Iterator[list[Row]]:
        def wanted(image: InputImage) -> bool:
            progress.advance(task)
            return unseen(image)

        fit = pretrained.preprocessing
        stream = batches(feeds, fit, size=batch_size, crop=crop, failed=failed, wanted=wanted)
        return predictor.rows(stream, failed)

    if state and out:
        with claimed(state), claimed(out):
            journal = Journal(predictor.adapter, state, out, overwrite=overwrite, exact=exact)
            if journal.rows_found:
                console.print(f"continuing {out}, which has {journal.rows_found} rows")
            with progress:
                journal.write(answers(journal.wanted))
    else:
        with claimed(out) if out else nullcontext(), progress:
            write_rows(answers(lambda _: True), out, overwrite=overwrite)
    console.print(*predictor.summary(), sep="\n")
    if failures:
        console.print(f"{len(failures)} failed, as listed above")
        raise typer.Exit(1)
