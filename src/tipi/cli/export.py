"""`tipi export`: write an adapted model as safetensors, torch.export or ONNX."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tipi.cli.options import Overwrite, Weights
from tipi.common.errors import TipiError


def export(
    model: Annotated[str, Argument(help="The unadapted model, as given to `tipi predict`.")],
    state: Annotated[Path, Option(help="A saved state of that model.")],
    out: Annotated[Path, Option(help="A .safetensors, .pt2 (torch.export) or .onnx file.")],
    overwrite: Overwrite = False,
    weights: Weights = None,
    per_sample: Annotated[
        bool,
        Option("--per-sample", help="Answer as a batch-statistics method does a lone sample."),
    ] = False,
) -> None:
    """Write the adapted model as a file that runs without tipi."""
    from tipi import Adapter, adapt
    from tipi.cli.terminal import console
    from tipi.common.files import check_apart, check_vacant
    from tipi.export import formats
    from tipi.models import load_model

    if state.is_dir():
        raise TipiError(
            f"--state {state} is a folder; name one file, such as a server's "
            f"{state / 'checkpoints' / 'stream-NAME.safetensors'}"
        )
    formats.check_format(out)
    check_apart(out, [state, weights, *Path(model).expanduser().glob("*.safetensors")])
    check_vacant(out, overwrite=overwrite)
    saved = Adapter.header(state)

    pretrained = load_model(model, weights)
    # Loading takes whichever weights were learned. The usual choice would need a norm layer.
    options: dict[str, Any] = {"parameters": "features"} if saved["learning"] else {}
    adapter = adapt(pretrained.module, saved["method"], **options)
    adapter.load(state)
    adapted = replace(pretrained, module=adapter.export(per_sample=per_sample))
    formats.write(adapted, adapter.scores, out)
    status = adapter.status()
    history = f"{status.updates} updates over {status.samples} samples"
    console.print(f"wrote {out}, adapted by {adapter.method.name} in {history}")
