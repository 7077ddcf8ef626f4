"""True labels: found for each file, and matched to a model's classes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tipi.common.errors import TipiError
from tipi.data.images import quiet
from tipi.data.label_matching import PathIndex, folded, match_rows
from tipi.data.label_table import read_label_table

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def labels_for(
    files: Sequence[Path],
    root: Path,
    csv_path: Path | None = None,
    *,
    note: Callable[[str], None] = quiet,
) -> list[str | None] | None:
    """Each file's label as written: from the CSV, else `root/labels.csv`, else its class folder.

    `note` hears of rows that name none of the files.
    """
    csv_path = csv_path or default_table(root)
    if csv_path:
        return _from_table(files, root, csv_path, note)
    places = [file.relative_to(root).parts for file in files]
    folders = [parts[0] if len(parts) > 1 else None for parts in places]
    return folders if any(folders) else None


def default_table(root: Path) -> Path | None:
    return root / "labels.csv" if os.path.lexists(root / "labels.csv") else None


def class_indices(
    raw: Sequence[str],
    names: Sequence[str] | None,
    ids: Sequence[str] | None = None,
    *,
    folders: bool = False,
) -> NDArray[np.int64]:
    """Match labels to a model's class names, their synonyms, its WordNet ids or its indices.

    `folders` says that the labels are the names of folders, which may not stand for classes.
    """
    names = names or ()
    known = _classes_by_name(names, ids)
    texts = {label: plain_label(label) for label in dict.fromkeys(raw)}
    # Classes may be named "1", "2", "3". Numbers are all names or all indices, never a mixture.
    numbers = {text for text in texts.values() if re.fullmatch(r"[0-9]{1,9}", text)}
    if not numbers <= known.keys():
        if names and max(map(int, numbers)) < len(names):
            _check_unambiguous(numbers, numbers & known.keys(), folders)
        for text in numbers:
            known[text] = {int(text)} if not names or int(text) < len(names) else set()
    for label, text in texts.items():
        if len(known[text]) > 1:
            raise TipiError(f"label {label!r} fits classes {sorted(known[text])}; use the index")
        if not known[text]:
            remedy = f"indices 0 to {len(names) - 1} or names like {names[0]!r}" if names else None
            raise TipiError(
                f"label {label!r} is not a class of the model; use {remedy or 'class indices'}"
            )
    return np.array([min(known[texts[label]]) for label in raw], dtype=np.int64)


def _check_unambiguous(numbers: set[str], named: set[str], folders: bool) -> None:
    """Refuse numbers that would all pass for indices, but probably mean something else."""
    strays = numbers - named
    if named and "0" not in strays:
        raise TipiError(
            f"label {min(named)!r} is the name of a class, and {min(strays)!r} is not; "
            "label every image with one of the model's class names"
        )
    # Days, cameras, severities and many data sets' classes are numbered from 1.
    if folders and numbers == {str(number + 1) for number in range(len(numbers))}:
        raise TipiError(
            "the folders are numbered from 1, but class indices start at 0; name them for their "
            "classes, or list the images in labels.csv"
        )


def _classes_by_name(names: Sequence[str], ids: Sequence[str] | None) -> defaultdict[str, set[int]]:
    """A class's whole name wins over another's synonym."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in (*enumerate(names), *enumerate(ids or ())):
        whole[plain_label(name)].add(index)
        for synonym in name.split(","):
            synonyms[plain_label(synonym)].add(index)
    return synonyms | whole


def plain_label(label: str) -> str:
    """A label without the differences that saving or typing it brings: `3.0`, `Great_Dane`."""
    text = " ".join(folded(label).replace("_", " ").split())
    if re.fullmatch(r"[0-9](\.[0-9]+)?e\+0[0-8]", text):  # As numpy.savetxt writes numbers.
        text = f"{float(text):f}"
    number = re.fullmatch(r"0*([0-9]+)([.,](?!000$)0+)?", text)  # 1,000 may be a thousand.
    return number[1] if number else text


def _from_table(
    files: Sequence[Path], root: Path, csv_path: Path, note: Callable[[str], None]
) -> list[str | None]:
    labels: list[str | None] = [None] * len(files)
    paths = PathIndex(files, csv_path.parent)
    rows = read_label_table(csv_path, paths.knows)
    for row, found in match_rows(rows, paths, root, csv_path, note):
        for index in found:
            if plain_label(labels[index] or row.label) != plain_label(row.label):
                raise TipiError(
                    f"{csv_path}, line {row.line}: {files[index]} is labelled both "
                    f"{labels[index]!r} and {row.label!r}; keep one row"
                )
            labels[index] = row.label
    return labels
