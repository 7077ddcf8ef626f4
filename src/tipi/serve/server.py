"""A server's life: resume its streams, answer until told to stop, and save them."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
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


class Server:
    def __init__(
        self, classifier: Classifier, folder: Path, limits: Limits, token: str | None
    ) -> None:
        self._streams = Streams(classifier.origin, folder, most=limits.streams)
        self._intake = Intake(limits)
        config = uvicorn.Config(
            create_app(classifier, self._streams, self._intake, token),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket, *, checkpoint_every: float, evict_after: float) -> None:
        """The model works on this thread, which loaded it, and HTTP gets another.

        Each thread that has used torch keeps a team of OpenMP threads. With two teams there are
        more threads than cores, and they go to sleep after every operation instead of spinning.
        """
        with (
            self._streams.checkpointing(every=checkpoint_every, evict_after=evict_after),
            ThreadPoolExecutor(1, "http") as thread,
        ):
            http = thread.submit(self._http.run, [listener])
            http.add_done_callback(lambda _: self._intake.close())
            try:
                self._intake.take_turns()
            finally:
                self.stop()
            http.result()

    def stop(self) -> None:
        """Finish the step under way, and refuse the requests that are waiting."""
        self._intake.stopping = self._http.should_exit = True

    def stop_on_signals(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        # nohup ignores SIGHUP, so that the server outlives its terminal.
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda *_: self.stop())
