"""A server's life: resume its streams, answer until told to stop, and save them."""

import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvicorn

from tipi.serve.app import create_app
from tipi.serve.classifier import Classifier
from tipi.serve.intake import Intake
from tipi.serve.limits import Limits
from tipi.serve.streams import Streams

# Docker kills ten seconds after it asks a process to stop, and the streams must be saved by then.
_GRACE_SECONDS = 5
# Longer than nginx's 60, so that a proxy never sends on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 75


@contextmanager
def serving(
    classifier: Classifier,
    folder: Path,
    limits: Limits,
    *,
    token: str | None,
    checkpoint_every: float,
    evict_after: float,
) -> Iterator[uvicorn.Server]:
    streams = Streams(classifier.origin, folder, most=limits.streams)
    with (
        streams.checkpointing(every=checkpoint_every, evict_after=evict_after),
        closing(Intake(limits)) as intake,
    ):
        config = uvicorn.Config(
            create_app(classifier, streams, intake, token),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        yield uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Answer until Ctrl-C or SIGTERM."""
    # uvicorn raises the signal again once it has stopped, which would skip the last checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.run([listener])
