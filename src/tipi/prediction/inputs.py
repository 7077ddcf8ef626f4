"""The paths given to `tipi predict`, opened as sources of named images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tipi.data import arrays, video
from tipi.data.dataset import Pixels
from tipi.data.images import list_images, read_image
from tipi.data.labels import class_folders, default_table, labels_for
from tipi.errors import TipiError

Read = tuple[int, Pixels | TipiError]
"""An image's place in its source, and its pixels or the reason that there are none."""


@dataclass(frozen=True)
class Labels:
    texts: Sequence[str | None]
    origin: str
    required: bool = False
    """Asked for by name, not merely found beside the images."""


@dataclass(frozen=True)
class Source:
    count: int | None
    name: Callable[[int], str]
    read: Callable[[np.random.Generator | None], Iterator[Read]]
    """Shuffles with the generator, if given one."""
    labels: Labels | None = None
    subfolders: frozenset[str] = frozenset()


def open_inputs(paths: Sequence[Path], labels: Path | None = None) -> list[Source]:
    """Check every input and find its labels, without decoding an image."""
    for path in filter(None, (*paths, labels)):
        if not path.exists():
            raise TipiError(f"{path} does not exist; check the path")
    if all(map(_holds_files, paths)):
        return [_open_files(paths, labels)]
    if labels and (len(paths) > 1 or paths[0].suffix.lower() in video.SUFFIXES):
        raise TipiError("--labels is for image files and folders, or for one array; leave it out")
    return [_open(path, labels) for path in paths]


def _holds_files(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() not in arrays.SUFFIXES + video.SUFFIXES


def _open(path: Path, labels: Path | None) -> Source:
    if _holds_files(path):
        return _open_files([path], labels)
    return _open_video(path) if path.suffix.lower() in video.SUFFIXES else _open_array(path, labels)


def _open_files(paths: Sequence[Path], table: Path | None) -> Source:
    files: list[Path] = []
    subfolders: set[str] = set()
    texts: list[str | None] = []
    origins: list[str] = []
    for path in paths:
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise TipiError(f"{path} holds no images; give a folder of JPEG, PNG or similar files")
        files += found
        own = labels_for(found, path) if path.is_dir() and not table else None
        texts += own or [None] * len(found)
        if own:
            origins.append(str(default_table(path) or f"the subfolders of {path}"))
        if path.is_dir():
            subfolders.update(filter(None, class_folders(found, path)))
    labels = Labels(texts, ", ".join(origins)) if origins else None
    if table:
        labels = Labels(labels_for(files, paths[0], table) or (), str(table), required=True)
    read = _reader(lambda index: read_image(files[index]), len(files))
    return Source(len(files), lambda index: str(files[index]), read, labels, frozenset(subfolders))


def _open_array(path: Path, label_file: Path | None) -> Source:
    images, indices = arrays.read_arrays(path)
    if label_file:
        indices = arrays.read_label_array(label_file, len(images))
    labels = None
    if indices is not None:
        labels = Labels(list(map(str, indices)), str(label_file or path), bool(label_file))
    return Source(len(images), _numbered(path), _reader(images.__getitem__, len(images)), labels)


def _open_video(path: Path) -> Source:
    def read(_: np.random.Generator | None) -> Iterator[Read]:
        """Frames always come in time order, and damage ends them."""
        try:
            yield from enumerate(video.read_frames(path))
        except TipiError as error:
            yield -1, error

    return Source(video.count_frames(path), _numbered(path), read)


def _numbered(path: Path) -> Callable[[int], str]:
    return lambda index: f"{path}#{index}"


def _reader(
    image: Callable[[int], Pixels], count: int
) -> Callable[[np.random.Generator | None], Iterator[Read]]:
    def read(shuffle: np.random.Generator | None) -> Iterator[Read]:
        for index in map(int, shuffle.permutation(count)) if shuffle else range(count):
            try:
                yield index, image(index)
            except TipiError as error:
                yield index, error

    return read
