"""Which file each row of a label table is about."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from tipi.common.errors import TipiError
from tipi.data.label_table import LabelRow

type _Parts = tuple[str, ...]


def match_rows(
    rows: Sequence[LabelRow],
    paths: PathIndex,
    root: Path,
    table: Path,
    note: Callable[[str], None],
    *,
    kind: str = "images",
) -> list[tuple[LabelRow, list[int]]]:
    """Each row that names one of the files, and where that file is among them."""
    files = paths.files
    if not rows:
        raise TipiError(f"{table} labels none of the {kind}; give each row a name and a label")
    find = paths.ending if any(paths.ending(row.file) for row in rows) else paths.moved
    matched, unmatched = [], []
    for row in rows:
        found = find(row.file)
        if len(found) > 1:
            exact = {_absolute(base / row.file.replace("\\", "/")) for base in (root, table.parent)}
            found = [index for index in found if _absolute(files[index]) in exact] or found
        if len({_absolute(files[index]) for index in found}) > 1:
            raise TipiError(
                f"{table}, line {row.line}: {row.file!r} fits both {files[found[0]]} and "
                f"{files[found[-1]]}; write its folder and extension too"
            )
        if found:
            matched.append((row, found))
        else:
            unmatched.append(row)
    if unmatched:
        example = f"such as {unmatched[-1].file!r} on line {unmatched[-1].line}"
        if not matched:
            raise TipiError(
                f"{table} labels none of the {kind}: its rows name other files, {example}; "
                f"write each path as it ends in {files[0]}"
            )
        note(f"{table}: {len(unmatched)} of {len(rows)} rows name none of the {kind}, {example}")
    return matched


def folded(text: str) -> str:
    """Text without the differences that file systems ignore or bring."""
    return unicodedata.normalize("NFC", text).casefold()


class PathIndex:
    """Finds files by their paths, with or without the extension."""

    def __init__(self, files: Sequence[Path], table_folder: Path) -> None:
        self.files = files
        self._endings: dict[_Parts, list[int]] = {}
        self._below: dict[_Parts, list[int]] = {}
        home = _parts(str(_absolute(table_folder)))
        for index, file in enumerate(files):
            folders = _parts(str(_absolute(file.parent)))
            for name in {folded(file.name), folded(file.stem)}:
                for start in range(len(folders) + 1):
                    self._endings.setdefault((*folders[start:], name), []).append(index)
                if home and folders[: len(home)] == home:
                    self._below.setdefault((*folders[len(home) - 1 :], name), []).append(index)

    def knows(self, name: str) -> bool:
        return bool(self.ending(name) or self.moved(name))

    def ending(self, name: str) -> list[int]:
        """The files whose path ends with `name`."""
        return self._endings.get(_parts(name), [])

    def moved(self, name: str) -> list[int]:
        """The files that `name` meant before the table's folder was moved, with them inside."""
        parts = _parts(name)
        return [i for start in range(len(parts)) for i in self._below.get(parts[start:], [])]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (drops `..`, and a link keeps its name)


def _parts(name: str) -> _Parts:
    return tuple(part for part in re.split(r"[/\\]", folded(name)) if part not in ("", ".", ".."))
