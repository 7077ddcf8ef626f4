"""Fetch a published file: checked, resumable, and whole or absent under its own name."""

import hashlib
import tarfile
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from importlib.metadata import version
from pathlib import Path
from ssl import SSLError
from time import sleep
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from filelock import FileLock
from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from tipi.common.errors import TipiError
from tipi.common.files import writing
from tipi.data.archives import unpack

ATTEMPTS = 5
"""Tries in a row that may bring nothing new."""
TIMEOUT_SECONDS = 60
MAX_WAIT_SECONDS = 300
"""The longest Retry-After that is waited for."""
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


@dataclass(frozen=True)
class Download:
    url: str
    size: float
    """Roughly how many bytes, to tell the user."""
    md5: str | None
    """None where no checksum was published. Such a file must be a tar archive."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def provide(file: Download, folder: Path, member: str | None = None, *, download: bool) -> Path:
    """Return the path of `file` in `folder`, or of the `member` that unpacking it leaves there.

    A copy of the file that is already in the folder is used, and is never removed.
    """
    whole = folder / file.name
    wanted = folder / member if member else whole
    if wanted.exists():
        return wanted
    if not download and not whole.exists():
        raise TipiError(
            f"{wanted} was not found; set root to the folder that holds it, put {file.url} in "
            f"{folder}, or allow the download (about {decimal(int(file.size))}) with "
            "--download, or download=True in Python"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f".{file.name}.lock"):
        if wanted.exists():  # another process got there first
            return wanted
        if not whole.exists():
            _fetch(file, whole)
        elif not _is_intact(file, whole):
            raise TipiError(f"{whole} is not the published file; delete it and download it again")
        if member:
            unpack(whole)
    if not wanted.exists():
        raise TipiError(f"{whole} does not hold {member}; delete it and download it again")
    return wanted


def _fetch(file: Download, path: Path) -> None:
    part = path.with_name(f"{path.name}.part")
    _receive_with_retries(file.url, part)
    if not _is_intact(file, part):
        part.unlink()
        raise TipiError(
            f"what came from {file.url} is not the published file and was discarded; run again, "
            f"or put the file in {path.parent}"
        )
    part.replace(path)


def _receive_with_retries(url: str, part: Path) -> None:
    failures, furthest = 0, _size(part)
    while True:
        try:
            return _receive(url, part)
        except (URLError, HTTPException, ConnectionError, TimeoutError, SSLError) as error:
            # Only new bytes are progress: a server that ignores ranges sends the same ones again.
            failures = 0 if _size(part) > furthest else failures + 1
            furthest = max(furthest, _size(part))
            hopeless = isinstance(error, HTTPError) and error.code not in _BUSY
            if hopeless or failures == ATTEMPTS:
                raise TipiError(
                    f"could not download {url} ({error}); run again to resume, or put the "
                    f"file in {part.parent}"
                ) from error
            wait = max(_retry_after(error), 2**failures // 2)
            if wait > MAX_WAIT_SECONDS:
                raise TipiError(
                    f"{url} asks for a wait of {wait:.0f} s ({error}); run again after that, or "
                    f"put the file in {part.parent}"
                ) from error
            if wait:
                Console(stderr=True).out(
                    f"{url}: {error}; trying again in {wait:.0f} s", highlight=False
                )
                sleep(wait)


def _retry_after(error: Exception) -> float:
    """The seconds that a server asks us to wait, as a number or as a date (RFC 9110, 10.2.3)."""
    asked = error.headers.get("Retry-After", "").strip() if isinstance(error, HTTPError) else ""
    if asked.isdecimal():
        return float(asked)
    try:
        date = parsedate_to_datetime(asked)
    except ValueError:
        return 0
    return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _receive(url: str, part: Path) -> None:
    """Complete `part`. If the connection breaks, what has arrived stays in it."""
    # Some hosts refuse Python's stock agent.
    request = Request(url, headers={"User-Agent": f"tipi-tta/{version('tipi-tta')}"})
    if start := _size(part):
        request.add_header("Range", f"bytes={start}-")
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # every byte had already arrived
        raise
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with response, Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        if response.headers.get_content_type() == "text/html":
            raise TipiError(
                f"{url} answered with a web page, not the file; try later, or fetch it in a "
                f"browser and put it in {part.parent}"
            )
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0  # the server ignored the range, and sends everything
        total = None if response.length is None else start + response.length
        task = progress.add_task(part.stem, completed=start, total=total)
        with writing(part), part.open("ab" if start else "wb") as output:
            while chunk := response.read1(1 << 20):
                progress.advance(task, output.write(chunk))
        # http.client reports a connection that closed early as an ordinary end of file.
        if response.length:
            raise IncompleteRead(b"", response.length)


def _is_intact(file: Download, path: Path) -> bool:
    if file.md5 is None:
        return tarfile.is_tarfile(path)
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == file.md5
