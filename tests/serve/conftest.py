import io
import runpy
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from PIL import Image

import tipi
from tipi.serve.access import listen
from tipi.serve.classifier import Classifier
from tipi.serve.folder import claimed
from tipi.serve.limits import Limits
from tipi.serve.server import Server


@pytest.fixture(scope="session")
def model():
    return runpy.run_path(str(Path(__file__).with_name("served_model.py")))["model"]


@pytest.fixture
def library(model):
    """Makes the adapter that a stream must answer like."""

    def make(method=tipi.methods.DEFAULT, seed=0):
        return tipi.adapt(model(seed).module, method, normalization=((0.5,) * 3, (0.25,) * 3))

    return make


@pytest.fixture
def batch():
    def make(seed=0, rows=4):
        return 1 + 2 * torch.randn(rows, 3, 8, 8, generator=torch.Generator().manual_seed(seed))

    return make


@pytest.fixture
def png():
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


class Client(httpx.Client):
    """Plain HTTP, and the real Triton client beside it."""

    def __init__(self, address, name="tiny"):
        super().__init__(base_url=f"http://{address}", verify=False, trust_env=False, timeout=60)
        self.address, self.name = address, name

    def triton(self, path=""):
        return closing(triton.InferenceServerClient(self.address + path))

    def infer(self, x, stream="", *, path="", binary=True, **options):
        given = triton.InferInput("input", list(x.shape), "FP32")
        given.set_data_from_numpy(x.numpy(), binary_data=binary)
        with self.triton(path) as client:
            result = client.infer(self.name, [given], sequence_id=stream, **options)
        return torch.tensor(result.as_numpy("output"))

    def streams(self):
        return {record["name"]: record for record in self.get("/streams").json()["streams"]}


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Client(*arguments))


@pytest.fixture(scope="session")
def running(model):
    """Runs a real server on loopback, in a thread."""

    @contextmanager
    def run(state, method=tipi.methods.DEFAULT, *, token=None, every=600, idle=600, **limits):
        settings = tipi.methods.configure(method)
        classifier = Classifier("tiny", model(), settings, torch.device("cpu"))
        limits = Limits(**{"body": 100_000, "batch": 32, "streams": 20, "queue": 20} | limits)
        options = {"checkpoint_every": every, "evict_after": idle}
        with listen("127.0.0.1", 0, token) as listener, claimed(state) as folder:
            server = Server(classifier, folder, limits, token)
            client = Client(f"127.0.0.1:{listener.getsockname()[1]}")
            client.stop, client.stop_on_signals = server.stop, server.stop_on_signals
            thread = threading.Thread(target=server.run, args=(listener,), kwargs=options)
            thread.start()
            try:
                with client:
                    yield client
            finally:
                server.stop()
                thread.join()

    return run


@pytest.fixture
def start(running, tmp_path):
    with ExitStack() as stack:
        yield lambda *method, **options: stack.enter_context(running(tmp_path, *method, **options))


@pytest.fixture(scope="module")
def lasting_server(running, tmp_path_factory):
    with running(tmp_path_factory.mktemp("state")) as client:
        yield client


@pytest.fixture
def server(lasting_server):
    """A server with the default method and no streams."""
    for name in lasting_server.streams():
        lasting_server.delete(f"/streams/{name}").raise_for_status()
    return lasting_server
