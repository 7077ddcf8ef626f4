"""The paths given to `tipi predict`, opened as sequences of named images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from tipi.common.errors import TipiError
from tipi.data import arrays, video
from tipi.data.dataset import Pixels
from tipi.data.frame_labels import FrameLabels, frame_labels_for
from tipi.data.images import COPY_MARK, list_images, quiet, read_image
from tipi.data.labels import default_table, labels_for
from tipi.data.pages import Page, list_pages
from tipi.predict.ledger import FileVersion

type LazyImage = tuple[int, Callable[[], Pixels]]
"""An image's place in its input, and what gives its pixels or raises why there are none."""
type IndexFilter = Callable[[int], bool]
"""Asked once about each place, in the order of reading."""
type ImageReader = Callable[[np.random.Generator | None, IndexFilter, int], Iterator[LazyImage]]
"""Shuffles with the generator, if given one. Sides may shrink to the given length."""


class InputImage(NamedTuple):
    name: str
    number: int | None
    """Its place in a file of several images."""
    version: Callable[[], FileVersion]
    """The file that it is read from."""


@dataclass(frozen=True)
class InputLabels:
    texts: Sequence[str | None]
    origin: str
    required: bool = False
    """Asked for by name, not merely found beside the images."""
    folders: bool = False
    """The texts are the names of folders, which may not stand for classes."""
    frames: FrameLabels | None = None
    """For a video, which text each frame has. `texts` then lists the table's different labels."""


@dataclass(frozen=True)
class OpenInput:
    """An array, a video, or image files and folders that were given one after another."""

    count: int | None
    image: Callable[[int], InputImage]
    read: ImageReader
    labels: InputLabels | None = None
    set_aside: Sequence[str] = ()
    """Why labels that were found, and not asked for, cannot be used."""
    several_folders: bool = False


def open_inputs(
    paths: Sequence[Path],
    labels: Path | None = None,
    *,
    bit_depth: int | None = None,
    note: Callable[[str], None] = quiet,
) -> list[OpenInput]:
    """Check every input and find its labels, without decoding an image."""
    for path in filter(None, (*paths, labels)):
        if not path.exists():
            raise TipiError(f"{path} does not exist; check the path")
    if labels and all(map(_is_video, paths)):
        return _open_labelled_videos(paths, labels, note)
    if labels and len(paths) > 1 and not all(map(_holds_files, paths)):
        raise TipiError(
            "--labels is for image files and folders, for videos, or for one array; "
            "give one kind of input, or leave it out"
        )
    opened = []
    for holds_files, group in groupby(paths, _holds_files):
        if holds_files:
            opened.append(_open_files(list(group), labels, bit_depth, note))
        else:
            opened += [
                _open_video(path) if _is_video(path) else _open_array(path, labels, bit_depth)
                for path in group
            ]
    return opened


def _holds_files(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() not in arrays.SUFFIXES + video.SUFFIXES


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES and not path.is_dir()


def _open_files(
    paths: Sequence[Path], table: Path | None, bit_depth: int | None, note: Callable[[str], None]
) -> OpenInput:
    groups = [(path, list_images(path, note) if path.is_dir() else [path]) for path in paths]
    files = [file for _, found in groups for file in found]
    labels: InputLabels | None
    set_aside: list[str] = []
    if table is None:
        labels, set_aside = _own_labels(groups, note)
    elif table.suffix.lower() in arrays.SUFFIXES:
        raise TipiError(f"{table} cannot label image files; give a CSV of file names and labels")
    else:
        root = paths[0] if len(paths) == 1 else table.parent
        texts = labels_for(files, root, table, note=note) or ()
        labels = InputLabels(texts, str(table), required=True)
    pages = list_pages(files)
    if labels:
        by_file = dict(zip(files, labels.texts, strict=True))
        labels = replace(labels, texts=[by_file[page.path] for page in pages])
    shared_version = cache(FileVersion)  # so that a file of many pages is hashed once

    def image(index: int) -> InputImage:
        path, number = page = pages[index]
        version = FileVersion if number is None else shared_version
        return InputImage(str(page), number, partial(version, path))

    def pixels(index: int, least: int) -> Pixels:
        path, number = pages[index]
        return read_image(path, least, page=number, bit_depth=bit_depth)

    several = len({file.absolute().parent for file in files}) > 1
    return OpenInput(len(pages), image, _reader(pixels, len(pages)), labels, set_aside, several)


def _own_labels(
    groups: Sequence[tuple[Path, list[Path]]], note: Callable[[str], None]
) -> tuple[InputLabels | None, list[str]]:
    """The labels in each folder, or else the names of several folders; and what was set aside."""
    texts: list[str | None] = []
    origins, set_aside = [], []
    for path, files in groups:
        origin = str(default_table(path) or f"the subfolders of {path}")
        try:
            own = labels_for(files, path, note=note) if path.is_dir() else None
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
    return InputLabels(texts, ", ".join(origins), folders=folders) if origins else None, set_aside


def _open_array(path: Path, label_file: Path | None, bit_depth: int | None) -> OpenInput:
    image, read_arrays = _numbered(path), partial(arrays.read_arrays, path, bit_depth=bit_depth)
    set_aside = []
    try:
        images, indices = read_arrays(labelled=not label_file)
    except TipiError as error:
        images, indices = read_arrays(labelled=False)  # Raises if the images are bad.
        set_aside.append(str(error))
    if label_file:
        indices = arrays.read_label_array(label_file, len(images))
    labels = None
    if indices is not None:
        labels = InputLabels(list(map(str, indices)), str(label_file or path), bool(label_file))
    elif images.unread and not set_aside:
        set_aside.append(f"{path}: {', '.join(images.unread)} not read; name the labels `labels`")
    read = _reader(lambda index, _: images[index], len(images))
    return OpenInput(len(images), image, read, labels, set_aside)


def _open_labelled_videos(
    paths: Sequence[Path], table: Path, note: Callable[[str], None]
) -> list[OpenInput]:
    if table.suffix.lower() in arrays.SUFFIXES:
        raise TipiError(f"{table} cannot label a video; give a CSV of frames and labels")
    found = frame_labels_for(paths, table, note)
    # Whether numbers are names or indices is decided once, for the whole table.
    texts = sorted({text for frames in found for text in frames.texts()})

    def opened(path: Path, frames: FrameLabels) -> OpenInput:
        source = _open_video(path, lambda count: note(frames.coverage(count)))
        return replace(source, labels=InputLabels(texts, str(table), required=True, frames=frames))

    return list(map(opened, paths, found, strict=True))


def _open_video(path: Path, ended: Callable[[int], None] = lambda _: None) -> OpenInput:
    """`ended` is told how many frames there were, which a file may not declare, or not truly."""

    def read(_: np.random.Generator | None, wanted: IndexFilter, least: int) -> Iterator[LazyImage]:
        """Frames always come in time order, and damage ends them."""
        index = -1
        try:
            for index, frame in enumerate(video.read_frames(path)):
                if wanted(index):
                    yield index, partial(np.asarray, frame)
        except TipiError as error:
            yield -1, partial(_raise, error)
        ended(index + 1)

    return OpenInput(video.count_frames(path), _numbered(path), read)


def _raise(error: TipiError) -> NoReturn:
    raise error


def _numbered(path: Path) -> Callable[[int], InputImage]:
    version = FileVersion(path)  # before it is opened, in case it is replaced while it waits
    return lambda index: InputImage(str(Page(path, index)), index, lambda: version)


def _reader(image: Callable[[int, int], Pixels], count: int) -> ImageReader:
    def read(
        shuffle: np.random.Generator | None, wanted: IndexFilter, least: int
    ) -> Iterator[LazyImage]:
        order = map(int, shuffle.permutation(count)) if shuffle else range(count)
        return ((index, partial(image, index, least)) for index in filter(wanted, order))

    return read
