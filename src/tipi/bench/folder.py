"""The files that a run writes beside its results, and how they are told from a user's own."""

import re
from pathlib import Path

from tipi.common.errors import TipiError
from tipi.common.files import writing

FAILURES = "failures.log"

# How each file begins, in every release so far.
_NOTE = "Figures are means over shifts, then over seeds"
_OPENINGS = {
    "report.md": rf"# .*\n\n{_NOTE}; ± is the standard deviation over seeds\.\n",
    "report.html": rf'(?s)<!doctype html>\n.*?</h1>\n<p class="note">{_NOTE}\. ',
    FAILURES: r"\Z|(?s:.+? on .+?), batch \d+, seed \d+: ",
}
_OPENING_LENGTH = 10_000


def check_ours(folder: Path) -> None:
    """Refuse a folder in which a run would change a file that no run wrote."""
    for name, opening in _OPENINGS.items():
        path = folder / name
        if path.exists() and not (path.is_file() and re.match(opening, _start(path))):
            raise TipiError(
                f"{path} was not written by tipi bench; move it, or choose another --out"
            )


def log_failure(folder: Path, text: str) -> None:
    path = folder / FAILURES
    with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as log:
        log.write(text)


def _start(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_OPENING_LENGTH)
