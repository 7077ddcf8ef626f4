import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from tipi.common.errors import TipiError
from tipi.common.trees import tensors_in
from tipi.core.adapter import Adapter
from tipi.methods import METHODS, Tent, TipiStream
from tipi.serve.folder import claimed, file_name, stored
from tipi.serve.streams import Streams

NOW, NEVER = -1, 1e9


@pytest.fixture
def clock(monkeypatch):
    """Stands still until it is set."""
    now = [0.0]
    monkeypatch.setattr("tipi.serve.streams.monotonic", lambda: now[0])
    return now


@pytest.fixture
def resume(library, tmp_path):
    return lambda *method, **seed: Streams(library(*method, **seed), tmp_path, most=9)


@contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("method", METHODS)
def test_an_evicted_stream_comes_back_intact(resume, library, batch, clock, tmp_path, method):
    streams, adapter = resume(method), library(method)
    for seed in range(4):
        assert torch.equal(streams.learn("a", batch(seed, 32)), adapter(batch(seed, 32)))
        record = streams["a"].record()
        clock[0] += 10**seed
        streams.checkpoint(0.5)
        assert streams["a"].record() == record | {"in_memory": False, "saved": True}
        if method in ("t3a", "rotta"):  # They keep samples or their features, which no file holds.
            adapter.save(tmp_path / method)
            adapter.load(tmp_path / method)


def test_a_slow_but_steady_stream_stays_in_memory(resume, batch, clock):
    streams, stayed = resume(), []
    for idle in (100, 100, 100, 300):
        streams.learn("a", batch())
        clock[0] += idle
        streams.checkpoint(10)
        stayed.append(streams["a"].record()["in_memory"])
    assert stayed == [False, True, True, False]


def test_streams_share_the_frozen_weights(resume, batch):
    streams = resume()
    for name in "ab":
        streams.learn(name, batch())
    frozen = (each._adapter.network.state.frozen().values() for each in streams)
    a, b = ([weight.data_ptr() for weight in weights] for weights in frozen)
    assert a == b != []


@pytest.mark.parametrize("rows", [1, 7, 64])
def test_a_stream_buffers_at_most_16_inputs(resume, rows):
    streams, most = resume(TipiStream(effort=0.1)), 0
    for x in torch.randn(130, 3, 12, 12, generator=torch.Generator().manual_seed(0)).split(rows):
        streams.learn("a", 2 * x + 1)
        buffer = streams["a"]._adapter._state.method.buffer
        # By storage, since a slice would keep the whole of its batch alive.
        held = {t.data_ptr(): t.untyped_storage().nbytes() for t in tensors_in(buffer)}
        most = max(most, sum(held.values()) / x[0].nbytes)
    assert 1 <= most <= 16


@pytest.mark.parametrize("method", METHODS)
def test_no_checkpoint_holds_input_data(resume, batch, tmp_path, method):
    streams, x = resume(method), batch(rows=3)
    streams.learn("a", x)
    streams.checkpoint(NEVER)
    [file] = tmp_path.iterdir()
    assert not any(torch.isin(x, t.float()).any() for t in load_file(file).values())


def test_a_server_evicts_at_intervals_and_resumes(start, library, batch, until, tmp_path):
    server, adapter = start(idle=0.02), library()
    for seed in range(2):
        assert torch.equal(server.infer(batch(seed, 32), "a"), adapter(batch(seed, 32)))
        until(lambda: not server.streams()["a"]["in_memory"])
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["stream-a.safetensors"]


def test_odd_names_get_files_of_their_own(resume, batch, tmp_path):
    names = ["cam", "Cam", "CAM", "con", "a.", "a ", "00:1b:44", "é", "É", "É" * 32, "X" * 64]
    streams = Streams(resume()._origin, tmp_path, most=20)
    for rows, name in enumerate(names, 1):
        streams.learn(name, batch(rows=rows))
    streams.checkpoint(NEVER)
    assert len({path.name.casefold() for path in tmp_path.iterdir()}) == len(names)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "stream-cam copy.safetensors").touch()
    resumed = {stream.name: stream.record()["samples"] for stream in resume()}
    assert resumed == {name: rows for rows, name in enumerate(names, 1)}


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a/../../b", "a\\b", "a\n", "a\0", "a%41", "é" * 33]
)
def test_a_name_that_could_mislead_is_refused(name):
    with pytest.raises(TipiError, match="cannot name a stream"):
        file_name(name)


def test_a_checkpoint_moved_in_is_resumed_and_touches_no_other_stream(
    resume, library, batch, tmp_path
):
    streams, visitor = resume("tent"), library(Tent(parameters="features", rate=0.1))
    visitor(batch(1))
    visitor.save(tmp_path / file_name("a"))
    assert torch.equal(streams.learn("a", batch()), visitor(batch()))
    assert torch.equal(streams.learn("b", batch()), library("tent")(batch()))


def test_a_full_disk_damages_nothing_and_loses_nothing(resume, batch, clock, tmp_path):
    streams = resume()
    streams.learn("a", batch())
    streams.checkpoint(NEVER)
    [file] = tmp_path.iterdir()
    earlier = file.read_bytes()
    streams.learn("a", batch())
    clock[0] += 1
    with full_disk():
        failures = streams.checkpoint(NOW)
    record = streams["a"].record()
    assert (failures, streams.failed_saves, record["in_memory"]) == (1, 1, True)
    assert "could not be saved" in record["error"]
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], earlier)

    with (
        full_disk(),
        pytest.raises(TipiError, match="could not be saved"),
        streams.checkpointing(every=600, evict_after=600),
    ):
        pass
    assert streams.checkpoint(NOW) == 0
    assert streams["a"].record()["error"] is None
    assert resume()["a"].record()["samples"] == 8


@pytest.mark.parametrize("fault", ["truncated", "another model", "another method"])
def test_a_bad_checkpoint_stops_its_stream_alone_and_is_kept(
    resume, library, batch, tmp_path, fault
):
    library().save(tmp_path / file_name("good"))
    bad = tmp_path / file_name("bad")
    others = {"another model": library(seed=1), "another method": library("tent")}
    others.get(fault, library()).save(bad)
    content = bad.read_bytes()[: -9 if fault == "truncated" else None]
    bad.write_bytes(content)

    streams = resume()
    assert "cannot resume" in streams["bad"].record()["error"]
    for first, last in product((False, True), repeat=2):
        with pytest.raises(TipiError, match="reset or delete it") as refusal:
            streams.learn("bad", batch(), first=first, last=last)
    streams.learn("good", batch())
    streams.checkpoint(NOW)
    assert (refusal.value.status, bad.read_bytes()) == (409, content)

    assert streams.reset("bad")["error"] is None
    assert torch.equal(streams.learn("bad", batch()), library()(batch()))


def test_a_bad_checkpoint_moved_in_outlasts_the_start_of_a_sequence(resume, batch, tmp_path):
    streams, bad = resume(), tmp_path / file_name("a")
    bad.write_bytes(b"damaged")
    with pytest.raises(TipiError, match="reset or delete it"):
        streams.learn("a", batch(), first=True)
    assert bad.read_bytes() == b"damaged"


@pytest.mark.parametrize("forget", ["reset", "delete", "restart"])
def test_what_was_forgotten_does_not_return_after_a_kill(resume, batch, tmp_path, forget):
    streams = resume()
    streams.learn("a", batch())
    streams.checkpoint(NEVER)
    if forget == "restart":
        streams.learn("a", batch(), first=True)
    else:
        getattr(streams, forget)("a")
    assert list(stored(tmp_path)) == []


def test_a_deleted_stream_is_not_revived_by_a_checkpoint(resume, batch, tmp_path, monkeypatch):
    streams, saving, go, save = resume(), threading.Event(), threading.Event(), Adapter.save

    def slow_save(*call):
        saving.set()
        go.wait(60)
        save(*call)

    monkeypatch.setattr(Adapter, "save", slow_save)
    for name in "ab":
        streams.learn(name, batch())
    with ThreadPoolExecutor(2) as pool:
        pool.submit(streams.checkpoint, NEVER)
        assert saving.wait(60)
        streams.delete("b")  # The checkpoint has listed it, and not yet reached it.
        deleting = pool.submit(streams.delete, "a")
        with pytest.raises(TimeoutError):
            deleting.result(0.05)
        go.set()
    assert list(tmp_path.iterdir()) == list(streams) == []


def test_one_server_to_a_folder_and_drafts_are_cleared(tmp_path):
    with claimed(tmp_path) as folder:
        (folder / ".partial-x").mkdir()
        with pytest.raises(TipiError, match="another server"), claimed(tmp_path):
            pass
        assert (folder / ".partial-x").exists()
    with claimed(tmp_path):
        assert list(folder.iterdir()) == []
