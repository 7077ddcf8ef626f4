"""`tipi export`: write an adapted model as safetensors, torch.export or ONNX."""

import glob
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tipi.cli.options import Overwrite, Settings, Weights, parse_settings
from tipi.common.errors import TipiError


def export(
    model: Annotated[str, Argument(help="The unadapted model, as given to `tipi predict`.")],
    state: Annotated[Path, Option(help="A saved state of that model.")],
    out: Annotated[Path, Option(help="A .safetensors, .pt2 (torch.export) or .onnx file.")],
    overwrite: Overwrite = False,
    weights: Weights = None,
    method: Annotated[
        str | None,
        Option(help="module:Class, for a method of your own.", show_default="the state's"),
    ] = None,
    options: Settings = None,
    per_sample: Annotated[
        bool,
        Option("--per-sample", help="Answer as a batch-statistics method does a lone sample."),
    ] = False,
    input_filter: Annotated[
        bool, Option(help="Put a learned input filter into the graph, or write the weights alone.")
    ] = True,
) -> None:
    """Write the adapted model as a file that runs without tipi."""
    from tipi import Adapter, methods
    from tipi.cli.terminal import console
    from tipi.common.files import check_apart, check_vacant
    from tipi.export import formats
    from tipi.models import load_model
    from tipi.predict.loop import adapt_pretrained

    if state.is_dir():
        raise TipiError(
            f"--state {state} is a folder; name one file, such as a server's "
            f"{state / 'checkpoints' / 'stream-NAME.safetensors'}"
        )
    formats.check_format(out)
    check_apart(out, [state, weights, *Path(model).expanduser().glob("*.safetensors")])
    check_vacant(out, overwrite=overwrite)
    saved = Adapter.header(state)
    # Importing a module runs it, so only the user may name one, and never a file.
    if not (method or saved["method"] in methods.METHODS):
        raise TipiError(
            f"{state} was adapted by {saved['method']}, which is not built in; "
            "name its class with --method module:Class"
        )
    kind, settings = methods.find_method(method or saved["method"]), parse_settings(options)
    if saved["learning"] and "parameters" in {field.name for field in fields(kind)}:
        settings.setdefault("parameters", list(map(glob.escape, saved["learning"])))

    pretrained = load_model(model, weights)
    adapter = adapt_pretrained(pretrained, methods.configure(kind, **settings))
    adapter.load(state)
    adapted = replace(
        pretrained, module=adapter.export(per_sample=per_sample, input_filter=input_filter)
    )
    formats.write(adapted, adapter.scores, out)
    status = adapter.status()
    history = f"{status.updates} updates over {status.samples} samples"
    console.print(f"wrote {out}, adapted by {adapter.method.name} in {history}")
