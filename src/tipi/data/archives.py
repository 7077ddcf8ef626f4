"""Unpack an archive into its own folder, and nowhere else."""

import gzip
import shutil
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from tipi.common.errors import TipiError
from tipi.common.files import writing


def unpack(archive: Path) -> None:
    """Unpack a .tar, .tar.gz or .gz beside itself. The caller keeps other processes out.

    Nothing appears until all of it has been read, and no existing file is replaced.
    """
    # The name is fixed so that the next attempt clears up after one that was killed.
    staging = archive.parent.resolve() / f".{archive.name}.unpacking"
    with suppress(FileNotFoundError):
        shutil.rmtree(staging)
    staging.mkdir()
    try:
        with writing(archive.parent):
            if ".tar" in archive.suffixes:
                _untar(archive, staging)
            else:
                with gzip.open(archive) as stream:
                    _write(stream, staging / archive.stem)
        _merge(staging, archive.parent)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise TipiError(
            f"{archive} cannot be unpacked ({error}); delete it and download it again"
        ) from error
    finally:
        shutil.rmtree(staging)


def _untar(archive: Path, folder: Path) -> None:
    # Data sets need no links, and links have defeated tarfile's own extraction filters.
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                continue
            path = (folder / member.name).resolve()
            stream = tar.extractfile(member) if member.isfile() else None
            if stream is None or folder not in path.parents:
                raise tarfile.TarError(f"{member.name!r} is not a plain file inside the archive")
            _write(stream, path)


def _write(stream: IO[bytes] | gzip.GzipFile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as output:
        shutil.copyfileobj(stream, output)


def _merge(source: Path, folder: Path) -> None:
    for entry in list(source.iterdir()):
        target = folder / entry.name
        if not target.exists():
            entry.rename(target)
        elif entry.is_dir():
            _merge(entry, target)
