"""Write a suite's results as one offline HTML page, and as Markdown."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2

from tipi.bench import figures, search, tables
from tipi.bench.cell import CellRecord
from tipi.bench.folder import check_ours
from tipi.bench.plan import LabelledCell
from tipi.bench.suite import Suite
from tipi.bench.summary import sections
from tipi.common.files import replacing


def write_report(
    folder: Path,
    suite: Suite,
    planned: list[LabelledCell],
    records: Mapping[str, CellRecord],
    failures: Mapping[str, str],
) -> None:
    """Only the cells that the suite needs now are shown. `failures` gives a reason by cell id."""
    entries = search.needed(planned, records, suite.finalists)
    parts = sections(entries, records)
    standings = search.standings(planned, records)
    styles = figures.styles(parts)
    shown = [records[entry.cell.id] for entry in entries if entry.cell.id in records]
    values = {
        "title": suite.title,
        "sections": parts,
        "tables": tables,
        "searches": lambda section: tables.searches(
            standings.get((section.data, section.stream), []), records
        ),
        "draw": lambda section: figures.draw(section, styles),
        "missing": [(e, failures.get(e.cell.id)) for e in entries if e.cell.id not in records],
        "devices": sorted({record["settings"]["device"] for record in shown}),
        "versions": sorted({f"{k} {v}" for record in shown for k, v in record["versions"].items()}),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tipi.bench"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["markdown"] = _escape_markdown
    check_ours(folder)  # again, as hours may have passed since the run began
    for name in ("report.md", "report.html"):
        with replacing(folder / name) as draft:
            draft.write_text(environment.get_template(name).render(values), encoding="utf-8")


def _escape_markdown(text: object) -> str:
    # An underscore inside a word is plain text already.
    return re.sub(
        r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split())
    )
