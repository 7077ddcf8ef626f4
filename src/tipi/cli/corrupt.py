"""`tipi corrupt`: write corrupted copies of images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tipi.cli.image_options import BitDepth


def corrupt(
    source: Annotated[Path, Argument(metavar="INPUT", help="An image folder, .npy or .npz.")],
    out: Annotated[Path, Option(help="Copies go to OUT/<corruption>/<severity>.")],
    corruption: Annotated[
        list[str] | None,
        Option(
            help="Such as fog, or a camera fault: low_light, colour_cast, overexposure or "
            "vignette. May be repeated.",
            show_default="all, the 15 of ImageNet-C",
        ),
    ] = None,
    severity: Annotated[
        list[int] | None, Option(help="1 to 5; may be repeated.", show_default="all 5")
    ] = None,
    seed: Annotated[int, Option(help="Fixes the random corruptions.")] = 0,
    size: Annotated[
        int | None,
        Option(
            help="First scale and crop to this square: your model's input size.",
            show_default="unchanged",
        ),
    ] = None,
    bit_depth: BitDepth = None,
) -> None:
    """Write corrupted copies of images, with their labels, to rehearse drift."""
    from rich.progress import MofNCompleteColumn, Progress

    from tipi.cli.terminal import console
    from tipi.data.corruptions import CORRUPTIONS, SEVERITIES
    from tipi.data.corruptions.copies import Copier, Variant

    names = [
        name
        for given in corruption or ["all"]
        for name in (CORRUPTIONS if given == "all" else [given])
    ]
    variants = [
        Variant(name, level)
        for name in dict.fromkeys(names)
        for level in dict.fromkeys(severity or SEVERITIES)
    ]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        copier = Copier(
            variants,
            out,
            seed,
            size,
            progress.track,
            report=lambda why: console.print(f"failed: {why}"),
            note=console.print,
            bit_depth=bit_depth,
        )
        summary = copier.copy(source)
    others = f" and {len(variants) - 1} more like it" if len(variants) > 1 else ""
    console.print(f"wrote {summary.written} images to {summary.paths[0]}{others}")
    if summary.left_out:
        console.print(f"not copied: {', '.join(summary.left_out)}; only images and `labels` are")
    if size is None and summary.side > 256:
        console.print("shrinking these for a model weakens noise and blur; give its size as --size")
    if summary.failed:
        console.print(f"{summary.failed} failed, as listed above")
        raise typer.Exit(1)
