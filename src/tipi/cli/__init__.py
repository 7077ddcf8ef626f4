"""The `tipi` command. Commands import the library when they run, so `--help` stays quick."""

import sys
import warnings

import typer

from tipi.cli import bench, corrupt, demo, export, predict, serve, train
from tipi.common.errors import TipiError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    predict.predict,
    serve.serve,
    export.export,
    bench.bench,
    train.train,
    corrupt.corrupt,
):
    app.command()(command)


@app.callback()
def tipi() -> None:
    """Test-time adaptation: a model improves on drifted data while it predicts."""
    # Such images are past our own limit too, and get our message. Naming the class loads Pillow.
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "tipi"
        message = f"{error.format_message().rstrip('.')}; see `{command} --help`"
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        message += "; check the path"
    except (TipiError, OSError) as error:
        message = str(error)
    from tipi.cli.terminal import console

    console.print(f"error: {message}")
    sys.exit(2)
