"""The state folder: one server at a time, and one checkpoint for each stream."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from tipi.common.errors import TipiError
from tipi.common.files import clear_drafts, sole_use

MAX_NAME_BYTES = 64
_NAME = re.compile(r"\w[\w .:@-]*")
# The prefix keeps clear of the names that Windows reserves, such as `con`.
_PREFIX, _SUFFIX = "stream-", ".safetensors"


@contextmanager
def claimed(state: Path) -> Iterator[Path]:
    """Yield the folder of checkpoints."""
    folder = state / "checkpoints"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    busy = f"another server is using {state}; give each its own --state"
    with sole_use(state / "server.lock", busy):
        clear_drafts(folder)
        yield folder


def file_name(stream: str) -> str:
    """Only small ASCII letters are spelled out, as file systems fold case and accents."""
    if not _is_name(stream):
        raise TipiError(
            f"{stream[:80]!r} cannot name a stream; use up to {MAX_NAME_BYTES} bytes of letters, "
            "digits, spaces and _.:@-, and start with a letter or a digit"
        )
    escaped = re.sub(rb"[^a-z0-9_-]", lambda byte: b"%%%02x" % byte[0][0], stream.encode())
    return f"{_PREFIX}{escaped.decode()}{_SUFFIX}"


def stored(folder: Path) -> Iterator[str]:
    """The streams that have a checkpoint. Files that no stream would write are passed over."""
    for path in folder.iterdir():
        stream = unquote(path.name.removeprefix(_PREFIX).removesuffix(_SUFFIX))
        if _is_name(stream) and file_name(stream) == path.name:
            yield stream


def _is_name(stream: str) -> bool:
    return bool(_NAME.fullmatch(stream)) and len(stream.encode()) <= MAX_NAME_BYTES
