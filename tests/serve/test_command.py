import io
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.methods import configure
from tipi.serve.classifier import Classifier

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("TIPI_TOKEN", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def command(tmp_path, connect):
    @contextmanager
    def run(*options):
        line = [sys.executable, "-m", "tipi.cli", "serve", "served_model:model", "--port=0"]
        line += ["--device=cpu", f"--state={tmp_path}", *options]
        with subprocess.Popen(line, cwd=HERE, stderr=subprocess.PIPE, text=True) as process:
            try:
                said = process.stderr.readline()
                found = re.match(r"serving (\S+) .* at http://(127\.0\.0\.1:\d+);", said)
                assert found, said
                yield process, connect(found[2], found[1])
            finally:
                process.kill()

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_kill_resumes_from_the_last_checkpoint_and_a_stop_loses_nothing(
    command, start, library, batch, until
):
    adapter = library()

    def step(server, seed):
        assert torch.equal(server.infer(batch(seed, 32), "a"), adapter(batch(seed, 32)))

    with command("--checkpoint-every=1") as (_, server):
        step(server, 0)
        until(lambda: server.streams()["a"]["saved"])
    with command() as (process, server):
        step(server, 1)
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
    step(start(), 2)


@pytest.fixture
def hang_up():
    """Sends this process SIGHUP, as a closed terminal does, while it serves."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    before = {number: signal.getsignal(number) for number in numbers}

    def send(server, inherited):
        signal.signal(signal.SIGHUP, inherited)
        server.stop_on_signals()
        signal.raise_signal(signal.SIGHUP)

    yield send
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_closed_terminal_saves_the_streams_and_under_nohup_stops_nothing(
    start, hang_up, batch, until, tmp_path
):
    server = start()
    hang_up(server, signal.SIG_IGN)
    server.infer(batch(), "a")
    hang_up(server, lambda *_: pytest.fail("the process would have died unsaved"))
    until((tmp_path / "checkpoints/stream-a.safetensors").exists)
    assert [path.name for path in tmp_path.glob("checkpoints/s*")] == ["stream-a.safetensors"]


def refusal(*options):
    with pytest.raises(TipiError) as error:
        CliRunner().invoke(app, ["serve", "x", *options], catch_exceptions=False)
    return str(error.value)


def test_any_address_but_loopback_needs_a_token(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    assert "set TIPI_TOKEN" in refusal("--host", "0.0.0.0")
    monkeypatch.setenv("TIPI_TOKEN", " ")
    assert "set TIPI_TOKEN" in refusal("--host", "::")
    monkeypatch.setenv("TIPI_TOKEN", "two words")
    assert "without spaces" in refusal()


def test_a_port_or_a_folder_in_use(start, tmp_path):
    assert "choose another --host or --port" in refusal(f"--port={start().base_url.port}")
    assert "another server" in refusal("--port=0", f"--state={tmp_path}")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "`serve` extra" in refusal()


def test_the_manuals_example_runs(server):
    page = (HERE.parents[1] / "docs/serve.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    example = example.replace("localhost:8000", server.address).replace("resnet18.tv_in1k", "tiny")
    names = {"x": np.ones((2, 3, 8, 8), np.float32)}
    exec(example, names)
    names["client"].close()
    assert names["logits"].shape == (2, 7)
    assert server.streams()["door"]["samples"] == 2


def test_a_users_method_its_options_and_a_bit_depth_reach_the_server(
    command, model, batch, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    files = io.BytesIO(), io.BytesIO()
    Image.fromarray(pixels).save(files[0], "PNG")
    Image.fromarray(np.rint(pixels * (4095 / 255)).astype(np.uint16)).save(files[1], "PNG")
    options = "--method=own_method:Rolled", "--option=places=1", "--bit-depth=12"
    with command(*options) as (_, server):
        torch.testing.assert_close(server.infer(batch(), "a"), model().module(batch().roll(1, 1)))
        shallow, deep = (
            server.post("/streams/a/predict", content=file.getvalue()) for file in files
        )
        assert deep.raise_for_status().json() == shallow.json()


def test_a_multilabel_model_is_served_with_a_sigmoid(model, batch):
    served = replace(model(), task="multilabel")
    classifier = Classifier("tiny", served, configure("source"), torch.device("cpu"))
    logits = classifier.origin.predict(batch(rows=1))
    confidences = [label["confidence"] for label in classifier.likeliest(logits)]
    assert confidences == pytest.approx(logits[0].sigmoid().topk(5).values.tolist(), abs=1e-6)
