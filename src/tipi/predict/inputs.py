"""The paths given to `tipi predict`, opened as sources of named images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NoReturn

import numpy as np

from tipi.common.errors import TipiError
from tipi.data import arrays, video
from tipi.data.dataset import Pixels
from tipi.data.images import COPY_MARK, list_images, read_image
from tipi.data.labels import default_table, labels_for

Read = tuple[int, Callable[[], Pixels]]
"""An image's place in its source, and what gives its pixels or raises why there are none."""
Wanted = Callable[[int], bool]
"""Asked once about each place, in the order of reading."""
Reader = Callable[[np.random.Generator | None, Wanted, int], Iterator[Read]]
"""Shuffles with the generator, if given one. Sides may shrink to the given length."""


@dataclass(frozen=True)
class Labels:
    texts: Sequence[str | None]
    origin: str
    required: bool = False
    """Asked for by name, not merely found beside the images."""
    folders: bool = False
    """The texts are the names of folders, which may not stand for classes."""


@dataclass(frozen=True)
class Source:
    count: int | None
    name: Callable[[int], str]
    read: Reader
    labels: Labels | None = None
    set_aside: Sequence[str] = ()
    """Why labels that were found, and not asked for, cannot be used."""
    several_folders: bool = False


def open_inputs(paths: Sequence[Path], labels: Path | None = None) -> list[Source]:
    """Check every input and find its labels, without decoding an image."""
    for path in filter(None, (*paths, labels)):
        if not path.exists():
            raise TipiError(f"{path} does not exist; check the path")
    if labels and not all(map(_holds_files, paths)) and (len(paths) > 1 or _is_video(paths[0])):
        raise TipiError("--labels is for image files and folders, or for one array; leave it out")
    sources = []
    for holds_files, group in groupby(paths, _holds_files):
        if holds_files:
            sources.append(_open_files(list(group), labels))
        else:
            sources += [_open_video(p) if _is_video(p) else _open_array(p, labels) for p in group]
    return sources


def _holds_files(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() not in arrays.SUFFIXES + video.SUFFIXES


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES


def _open_files(paths: Sequence[Path], table: Path | None) -> Source:
    groups = [(path, list_images(path) if path.is_dir() else [path]) for path in paths]
    files = [file for _, found in groups for file in found]
    labels: Labels | None
    set_aside: list[str] = []
    if table is None:
        labels, set_aside = _own_labels(groups)
    elif table.suffix.lower() in arrays.SUFFIXES:
        raise TipiError(f"{table} cannot label image files; give a CSV of file names and labels")
    else:
        labels = Labels(labels_for(files, paths[0], table) or (), str(table), required=True)
    read = _reader(lambda index, least: read_image(files[index], least), len(files))
    several = len({file.absolute().parent for file in files}) > 1
    return Source(len(files), lambda index: str(files[index]), read, labels, set_aside, several)


def _own_labels(groups: Sequence[tuple[Path, list[Path]]]) -> tuple[Labels | None, list[str]]:
    """The labels in each folder, or else the names of several folders; and what was set aside."""
    texts: list[str | None] = []
    origins, set_aside = [], []
    for path, files in groups:
        origin = str(default_table(path) or f"the subfolders of {path}")
        try:
            own = labels_for(files, path) if path.is_dir() else None
        except TipiError as error:
            own = None
            set_aside.append(f"{origin}: {str(error).removeprefix(origin).lstrip(',: ')}")
        texts += own or [None] * len(files)
        if own:
            origins.append(origin)
    # A folder of corrupted copies is named for its severity.
    classes = {path for path, _ in groups if path.is_dir() and not (path / COPY_MARK).exists()}
    if len(classes) > 1 and not origins and not set_aside:
        texts = [path.name if path in classes else None for path, files in groups for _ in files]
        origins = ["the folders' names"]
    folders = not any(default_table(path) for path, _ in groups)
    return Labels(texts, ", ".join(origins), folders=folders) if origins else None, set_aside


def _open_array(path: Path, label_file: Path | None) -> Source:
    set_aside = []
    try:
        images, indices = arrays.read_arrays(path, labelled=not label_file)
    except TipiError as error:
        images, indices = arrays.read_arrays(path, labelled=False)  # Raises if the images are bad.
        set_aside.append(str(error))
    if label_file:
        indices = arrays.read_label_array(label_file, len(images))
    labels = None
    if indices is not None:
        labels = Labels(list(map(str, indices)), str(label_file or path), bool(label_file))
    elif images.unread and not set_aside:
        set_aside.append(f"{path}: {', '.join(images.unread)} not read; name the labels `labels`")
    read = _reader(lambda index, _: images[index], len(images))
    return Source(len(images), _numbered(path), read, labels, set_aside)


def _open_video(path: Path) -> Source:
    def read(_: np.random.Generator | None, wanted: Wanted, least: int) -> Iterator[Read]:
        """Frames always come in time order, and damage ends them."""
        try:
            frames = enumerate(video.read_frames(path))
            yield from ((i, partial(np.asarray, frame)) for i, frame in frames if wanted(i))
        except TipiError as error:
            yield -1, partial(_raise, error)

    return Source(video.count_frames(path), _numbered(path), read)


def _raise(error: TipiError) -> NoReturn:
    raise error


def _numbered(path: Path) -> Callable[[int], str]:
    return lambda index: f"{path}#{index}"


def _reader(image: Callable[[int, int], Pixels], count: int) -> Reader:
    def read(shuffle: np.random.Generator | None, wanted: Wanted, least: int) -> Iterator[Read]:
        order = map(int, shuffle.permutation(count)) if shuffle else range(count)
        return ((index, partial(image, index, least)) for index in filter(wanted, order))

    return read
