"""The `tipi` command. Commands import the library when they run, so `--help` stays quick."""

import sys

import typer

from tipi.cli import bench, corrupt, demo, predict, train
from tipi.errors import TipiError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo.demo, predict.predict, bench.bench, train.train, corrupt.corrupt):
    app.command()(command)


@app.callback()
def tipi() -> None:
    """Test-time adaptation: a model improves on drifted data while it predicts."""


def main() -> None:
    try:
        app()
    except (TipiError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
