"""Where files are cached, who may replace them, and how they are written whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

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
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write, which the system reports with no name.

    Enter it before the file is opened, since closing a file writes too.
    """
    try:
        yield
    except OSError as error:
        # A full or failing disk is a plain OSError. Its subclasses are for pipes and networks.
        if type(error) is OSError and error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path, *, durably: bool = False) -> Iterator[Path]:
    """Yield a path to write a file or folder at, which becomes `path` if nothing is raised.

    A file that is written `durably` also survives a power cut, as the old one or as the new.
    Drafts that killed processes left in the same folder are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned_drafts(path.parent)
    with writing(path), _draft_folder(path) as folder:
        draft = folder / path.name
        yield draft
        if durably:
            _sync(draft, os.O_RDWR)
        draft.replace(path)
        if durably and os.name == "posix":  # Windows cannot open a folder
            _sync(path.parent, os.O_RDONLY)


def clear_drafts(folder: Path) -> None:
    """Remove every draft, with a lock or without. Nobody else may be writing in `folder`."""
    _clear_abandoned_drafts(folder)
    for draft in folder.glob(f"{_DRAFT}*/"):
        shutil.rmtree(draft)


@contextmanager
def _draft_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`. A lock, taken before it is made, shows that it is in use."""
    folder = path.parent / f"{_DRAFT}{uuid4().hex}"
    with ExitStack() as stack:
        # Where the file system has no locks, nobody can take this one and clear the draft either.
        with suppress(OSError):
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
        stack.callback(_discard, folder)
        try:
            folder.mkdir(mode=0o700)
            yield folder
        except OSError as error:
            if folder.name in str(error.filename):  # a name that the user never chose
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise


def _clear_abandoned_drafts(folder: Path) -> None:
    """The system frees a lock when its process ends, so one that can be taken has no writer."""
    for lock in folder.glob(f"{_DRAFT}{'[0-9a-f]' * 32}.lock"):
        with suppress(Timeout, OSError), FileLock(lock, blocking=False):
            _discard(lock.with_suffix(""))


def _discard(draft: Path) -> None:
    # The lock goes last, so that whatever cannot be removed now is tried again later.
    with suppress(OSError):
        if draft.exists():
            shutil.rmtree(draft)
        draft.with_suffix(".lock").unlink()


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
