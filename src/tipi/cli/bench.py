"""`tipi bench`: run a suite's cells, and report on them."""

import itertools
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tipi.cli.options import MayDownload, Settings, parse_settings
from tipi.common.errors import TipiError


def bench(
    suite: Annotated[Path, typer.Argument(help="A TOML file of methods, data and streams.")],
    out: Annotated[Path, typer.Option(help="The folder for results and reports. A run resumes.")],
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Cells to run at once.", show_default="1, or all that Ray can"),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="Such as cpu or cuda:1.", show_default="cuda if present; cpu on Ray"),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    download: MayDownload = False,
    options: Settings = None,
) -> None:
    """Run methods × data × streams × batch sizes × seeds, and write results and a report."""
    from tipi.bench import cluster, local, runner, search
    from tipi.bench.folder import FAILURES, check_ours, log_failure
    from tipi.bench.plan import plan, with_options
    from tipi.bench.report import write_report
    from tipi.bench.results import open_results
    from tipi.bench.suite import load_suite
    from tipi.common.devices import usable_device

    execute: runner.Executor
    if ray:
        if device not in (None, "cpu", "cuda"):
            raise TipiError(f"Ray chooses the device itself; replace {device!r} with cpu or cuda")
        device = device or "cpu"
        execute = partial(cluster.execute, workers=workers, address=ray)
    else:
        device = str(usable_device(device))
        execute = partial(local.execute, workers=workers or 1)
    settings = with_options(load_suite(suite), parse_settings(options))
    check_ours(out)
    planned = plan(settings, device=device, download=download)
    failures, tried = {}, set[str]()
    with open_results(out) as results:
        # A search asks for more cells after each of its rounds.
        for round_number in itertools.count():
            entries = search.needed(planned, results.records, settings.finalists)
            todo = [e for e in runner.pending(entries, results) if e.cell.id not in tried]
            if todo or not round_number:
                typer.echo(f"{len({entry.cell.id for entry in entries})} cells, {len(todo)} to run")
            if not todo:
                break
            tried |= {entry.cell.id for entry in todo}
            for count, (entry, outcome) in enumerate(runner.run(todo, results, execute), 1):
                progress = f"[{count}/{len(todo)}] {entry}"
                if isinstance(outcome, local.Failure):
                    failures[entry.cell.id] = outcome.reason
                    typer.echo(f"{progress} failed: {outcome.reason}", err=True)
                    log_failure(out, f"{entry}: {outcome.reason}\n{outcome.details}\n")
                else:
                    typer.echo(f"{progress}: {outcome['accuracy']:.1%}")
        write_report(out, settings, planned, results.records, failures)
    typer.echo(f"Report: {out / 'report.html'}")
    if failures:
        typer.echo(
            f"{len(failures)} of {len(tried)} cells failed; see {out / FAILURES}. "
            "The next run tries them again.",
            err=True,
        )
        raise typer.Exit(1)
