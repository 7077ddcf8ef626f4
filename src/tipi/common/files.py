"""Where files are cached, who may replace them, and how they are written whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tipi.common.errors import TipiError

_DRAFT = ".partial-"


def cache_folder() -> Path:
    return Path(os.environ.get("TIPI_CACHE") or Path.home() / ".cache" / "tipi")


def check_apart(out: Path, inputs: Iterable[Path | None]) -> None:
    for path in filter(None, inputs):
        both_exist = out.exists() and path.exists()
        if out.samefile(path) if both_exist else out.resolve() == path.resolve():
            raise TipiError(f"--out {out} is one of the inputs; choose another name")


def check_vacant(out: Path, *, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        raise TipiError(f"{out} already exists; choose another name, or pass --overwrite")


@contextmanager
def sole_use(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file, which is released when the process ends, however that happens."""
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout as error:
        raise TipiError(refusal) from error
    with held:
        yield


@contextmanager
def replacing(path: Path, *, durably: bool = False) -> Iterator[Path]:
    """Yield a path to write a file or folder at, which becomes `path` if nothing is raised.

    A file that is written `durably` also survives a power cut, as the old one or as the new.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_DRAFT) as folder:
        draft = Path(folder) / path.name
        yield draft
        if durably:
            _sync(draft, os.O_RDWR)
        draft.replace(path)
    if durably and os.name == "posix":  # Windows cannot open a folder
        _sync(path.parent, os.O_RDONLY)


def clear_drafts(folder: Path) -> None:
    """Remove what a kill in the middle of `replacing` left. Nobody else may be writing there."""
    for draft in folder.glob(f"{_DRAFT}*"):
        shutil.rmtree(draft)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
