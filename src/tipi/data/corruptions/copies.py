"""Corrupted copies of an image folder or an array file, written where the user can use them."""

import csv
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tipi.common.errors import TipiError, or_error
from tipi.common.files import replacing
from tipi.common.spreadsheets import escape_cell
from tipi.data import arrays
from tipi.data.corruptions.catalogue import check, corrupt_nth
from tipi.data.dataset import Pixels
from tipi.data.images import COPY_MARK, check_size, list_images, read_image
from tipi.data.labels import default_table, labels_for
from tipi.data.levels import check_bit_depth
from tipi.data.pages import Page, list_pages
from tipi.data.threads import in_order


class Variant(NamedTuple):
    name: str
    severity: int


class Track(Protocol):
    def __call__[T](self, steps: Iterable[T], /, *, total: int) -> Iterable[T]: ...


class CopySummary(NamedTuple):
    paths: list[Path]
    written: int
    failed: int
    side: int
    """The largest shorter side among the images written."""
    left_out: Sequence[str] = ()
    """The names of an archive's other arrays."""


@dataclass(frozen=True)
class Copier:
    variants: Sequence[Variant]
    out: Path
    seed: int
    size: int | None
    track: Track
    report: Callable[[TipiError], None]
    """Told of each image that cannot be read."""
    note: Callable[[str], None]
    """Told of files and of rows of labels that are passed over."""
    bit_depth: int | None = None

    def copy(self, source: Path) -> CopySummary:
        check_bit_depth(self.bit_depth)
        for variant in self.variants:
            check(*variant, self.seed)
        if self.size is not None:
            if self.size < 1:
                raise TipiError(f"--size is {self.size}; give 1 or more")
            check_size(self.size, self.size)
        if not source.exists():
            raise TipiError(f"{source} does not exist; check the path")
        if source.is_dir():
            return self._copy_folder(source)
        if source.suffix.lower() in arrays.SUFFIXES:
            return self._copy_array(source)
        raise TipiError(f"{source} is not a folder, .npy or .npz; put images in a folder")

    def _copy_folder(self, root: Path) -> CopySummary:
        paths = self._destinations("")
        files = list_images(root, self.note)
        pages = list_pages(files)
        names = _png_names(pages, root)
        found = labels_for(files, root, note=self.note) if default_table(root) else None
        labels = dict(zip(files, found, strict=True)) if found else {}

        def copy_one(folders: Sequence[Path], index: int) -> int | TipiError:
            file, number = pages[index]
            try:
                pixels = self._fit(read_image(file, page=number, bit_depth=self.bit_depth))
            except TipiError as error:
                return error
            for variant, folder in zip(self.variants, folders, strict=True):
                path = folder / names[index]
                path.parent.mkdir(parents=True, exist_ok=True)
                copy = corrupt_nth(pixels, index, *variant, self.seed)
                Image.fromarray(copy).save(path, "PNG", compress_level=1)
            return int(min(pixels.shape[:2]))

        with _drafting(paths) as drafts:
            # The threads must stop before the drafts are removed.
            with closing(in_order(partial(copy_one, drafts), range(len(pages)))) as results:
                sides = self._readable(self.track(results, total=len(pages)), root)
            for draft in drafts:
                (draft / COPY_MARK).touch()
                if labels:
                    _write_labels(draft, {names[i]: labels[pages[i].path] for i in sides})
        return CopySummary(paths, len(sides), len(pages) - len(sides), max(sides.values()))

    def _copy_array(self, source: Path) -> CopySummary:
        paths = self._destinations(source.suffix.lower())
        images, labels = arrays.read_arrays(source, bit_depth=self.bit_depth)

        @or_error
        def side(index: int) -> int:
            height, width = images[index].shape[:2]
            return self.size or min(height, width)

        def copy_one(job: tuple[Variant, int]) -> Pixels:
            variant, index = job
            return corrupt_nth(self._fit(images[index]), index, *variant, self.seed)

        # An array's header states its length, so the unreadable images are found first.
        sides = self._readable(map(side, range(len(images))), source)
        kept = list(sides)
        with _drafting(paths) as drafts:
            copies = in_order(copy_one, product(self.variants, kept))
            tracked = iter(self.track(copies, total=len(kept) * len(drafts)))
            for draft in drafts:
                own = (next(tracked) for _ in kept)
                _write_array(draft, own, len(kept), None if labels is None else labels[kept])
        return CopySummary(
            paths, len(kept), len(images) - len(kept), max(sides.values()), images.unread
        )

    def _destinations(self, suffix: str) -> list[Path]:
        paths = [self.out / name / f"{severity}{suffix}" for name, severity in self.variants]
        for path in filter(os.path.lexists, paths):
            raise TipiError(f"{path} already exists; remove it, or choose another --out")
        return paths

    def _fit(self, pixels: Pixels) -> Pixels:
        if self.size is None:
            return pixels
        square = self.size, self.size
        return np.asarray(ImageOps.fit(Image.fromarray(pixels), square, Image.Resampling.BILINEAR))

    def _readable(self, results: Iterable[int | TipiError], source: Path) -> dict[int, int]:
        """Each readable image's shorter side, by its index."""
        sides = {}
        for index, result in enumerate(results):
            if isinstance(result, TipiError):
                self.report(result)
            else:
                sides[index] = result
        if not sides:
            raise TipiError(f"no image in {source} can be read; see the reasons above")
        return sides


@contextmanager
def _drafting(paths: Sequence[Path]) -> Iterator[list[Path]]:
    with ExitStack() as stack:
        yield [stack.enter_context(replacing(path)) for path in paths]


def _png_names(pages: Sequence[Page], root: Path) -> list[Path]:
    """`a.jpg` becomes `a.png`, unless two would then collide: then all become `a.jpg.png`."""
    full = [Page(path.relative_to(root), number) for path, number in pages]
    short = [Page(path.with_suffix(""), number) for path, number in full]
    distinct = len({str(page).casefold() for page in short}) == len(pages)
    return [Path(f"{page}.png") for page in (short if distinct else full)]


def _write_labels(folder: Path, labels: dict[Path, str | None]) -> None:
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("file", "label"))
        for path, label in labels.items():
            name = path.as_posix()
            if label:
                # Unlike `'=a.png`, `./=a.png` is a path that any other program can open.
                writer.writerow(
                    map(escape_cell, (name if name[0].isalnum() else f"./{name}", label))
                )


def _write_array(
    path: Path, images: Iterable[Pixels], count: int, labels: NDArray[np.int64] | None
) -> None:
    if path.suffix == ".npy":
        with path.open("wb") as file:
            arrays.write_npy(file, images, count)
        return
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            arrays.write_npy(member, images, count)
        if labels is not None:
            with archive.open("labels.npy", "w") as member:
                np.save(member, labels)
