"""`tipi demo`: the main job, offline."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tipi.common.errors import TipiError
from tipi.common.files import check_vacant
from tipi.demo.picture import DEFAULT_PICTURE, is_ours

PICTURES = (".png", ".svg", ".pdf")


def demo(
    out: Annotated[
        Path, Option(dir_okay=False, help="The picture of accuracy over time.")
    ] = DEFAULT_PICTURE,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Fixes the model, the stream and the methods.")
    ] = 0,
    batch_size: Annotated[int, Option(min=1, max=1024, help="Images per call.")] = 2,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that the demo did not draw.")
    ] = False,
) -> None:
    """Train a small digit classifier, let its input drift, and compare methods. Works offline."""
    if out.suffix.lower() not in PICTURES:
        raise TipiError(f"cannot draw to {out}; end its name with {' or '.join(PICTURES)}")
    if not is_ours(out):
        check_vacant(out, overwrite=overwrite)

    import torch
    from rich.console import Console

    from tipi.cli import terminal
    from tipi.demo.digits import compare, draw, table

    torch.set_num_threads(1)  # on tensors this small, threads only wait for each other
    with terminal.console.status("Training a small model, then streaming digits through it"):
        results = compare(seed=seed, batch_size=batch_size)
    title = f"Accuracy on drifting handwritten digits, batch size {batch_size}"
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table(results, title))
    draw(results, title, out)
    console.print(f"Accuracy over time is drawn in {out}", soft_wrap=True)
