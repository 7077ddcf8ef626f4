"""What a server will take on, and how it declines the rest."""

from dataclasses import dataclass

from tipi.common.errors import TipiError

UPLOAD_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Limits:
    body: int
    """Bytes in a request."""
    batch: int
    """Samples in a request."""
    streams: int
    """Streams in memory and on disk together."""
    queue: int
    """Requests that are being uploaded, are waiting, or are being answered."""


class Refusal(TipiError):
    """A request declined with an HTTP status of its own. Any other TipiError is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
