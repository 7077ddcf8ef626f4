import json
import shutil
import subprocess
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from tipi.bench.plan import plan
from tipi.bench.suite import load_suite
from tipi.cli import app
from tipi.common.files import cache_folder

SUITE = """
batch_sizes = [4]

[[data]]
label = "colours"
model = "bench.colour_model:build"
source = "colours.npz"
corruptions = ["contrast", "gaussian_noise"]
limit = 24

[[methods]]
name = "tipi"
"""


def eventually(condition):
    for _ in range(2400):
        if value := condition():
            return value
        time.sleep(0.05)
    pytest.fail("waited in vain")


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Bench:
    """A folder with a suite and its data, and what a user does with them."""

    def __init__(self, folder):
        self.folder, self.suite, self.out = folder, folder / "suite.toml", folder / "out"
        self.suite.write_text(SUITE)
        self.write_images()

    def write_images(self, seed=0, labels=None):
        colours = np.arange(40) % 3
        noise = np.random.default_rng(seed).integers(0, 100, (40, 10, 10, 3))
        images = (noise + 100 * np.eye(3)[colours, None, None]).astype(np.uint8)
        labels = colours if labels is None else labels
        np.savez(self.folder / "colours.npz", images=images, labels=labels)

    def edit(self, old, new):
        text = self.suite.read_text()
        assert old in text
        self.suite.write_text(text.replace(old, new))

    def add(self, text):
        self.suite.write_text(f"{self.suite.read_text()}\n{text}\n")

    def plan(self, **options):
        return plan(load_suite(self.suite), **options)

    def ids(self, **options):
        return {entry.cell.id for entry in self.plan(**options)}

    def arguments(self, *options):
        return ["bench", str(self.suite), "--out", str(self.out), "--device", "cpu", *options]

    def run(self, *options):
        return CliRunner().invoke(app, self.arguments(*options), catch_exceptions=False)

    def records(self):
        return [json.loads(line) for line in (self.out / "results.jsonl").read_text().splitlines()]

    def answers(self):
        keys = ("accuracy_over_time", "calibration_error", "status")
        return {record["id"]: [record[key] for key in keys] for record in self.records()}

    def script(self, *actions):
        """Say what befalls each of the next cells to start; see colour_model.py."""
        (cache_folder() / "script").mkdir(exist_ok=True)
        for number, action in enumerate(actions):
            (cache_folder() / "script" / f"{number}.{action}").touch()

    def hanging(self, running):
        """Wait for a cell to hang. Gives its pid, its fork server's, and that of its starter.

        There is no time limit, since a busy machine may take minutes to start a worker.
        """
        file = cache_folder() / "hanging"
        while not (file.exists() and file.read_text()):
            assert running(), "the run ended before a cell hung"
            time.sleep(0.05)
        return [int(pid) for pid in file.read_text().split()]

    def wait_for_exit(self, *pids):
        eventually(lambda: not any(map(alive, pids)))


@pytest.fixture
def bench(tmp_path):
    yield Bench(tmp_path)
    shutil.rmtree(cache_folder() / "script", ignore_errors=True)
    (cache_folder() / "hanging").unlink(missing_ok=True)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these cells do."""
    monkeypatch.setattr("tipi.bench.figures.draw", lambda section, styles: {})
