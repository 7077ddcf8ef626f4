"""Learning in the background, under every method."""

import copy
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from zoo import ALL, Wrapped, changed, convnet, eager, images, play, stream, weights

import tipi


@pytest.fixture(autouse=True)
def usual_priority(monkeypatch):
    """On a busy machine, a thread that gives way would keep these tests waiting."""
    asked = []
    monkeypatch.setattr(os, "setpriority", lambda *how: asked.append(how), raising=False)
    return asked


class Gate:
    """Holds up, or fails, the passes that the learning thread makes."""

    def __init__(self, error=None):
        self.reached, self.open, self.error = threading.Event(), threading.Event(), error

    def __deepcopy__(self, memo):
        return self

    def __call__(self, logits):
        if threading.current_thread().name.startswith("tipi"):
            self.reached.set()
            assert self.open.wait(60)
            if self.error:
                raise self.error
        return logits


def held_up(method, first):
    gate = Gate()
    adapter = eager(Wrapped(gate), method, background=True)
    adapter(first)
    assert gate.reached.wait(60)
    return adapter, gate


@pytest.mark.parametrize("method", ALL)
def test_a_thread_that_keeps_up_learns_what_a_plain_adapter_does(method):
    adapter, plain = eager(convnet(), method, background=True), eager(convnet(), method)
    for x in stream():
        x[0] = torch.nan
        torch.testing.assert_close(adapter(x), plain.predict(x), equal_nan=True)
        plain(x)
        assert adapter.status() == plain.status()
    assert not changed(adapter, weights(plain))
    for other in (adapter.fork(), copy.deepcopy(adapter)):
        assert torch.equal(other(images()), plain.predict(images()))


def reloaded(adapter, file):
    adapter.save(file)
    twin = eager(Wrapped(Gate()), "tent")
    twin.load(file)
    return weights(twin)


READINGS = {
    "predict": lambda adapter, _: adapter.predict(images(seed=9)),
    "status": lambda adapter, _: adapter.status().updates,
    "fork": lambda adapter, _: weights(adapter.fork()),
    "save": reloaded,
    "export": lambda adapter, _: weights(adapter.export(per_sample=True)),
    "to": lambda adapter, _: weights(adapter.double()),
}


@pytest.mark.parametrize("reading", READINGS)
def test_the_last_frames_are_learned_from_before_the_state_is_read(reading, tmp_path):
    read, frames = READINGS[reading], stream(3, 4)
    plain = eager(Wrapped(Gate()), "tent")
    play(plain, frames)
    adapter, gate = held_up("tent", frames[0])
    play(adapter, frames[1:])
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(read, adapter, tmp_path / "ours")
        try:
            with pytest.raises(TimeoutError):
                ours.result(0.02)
            assert adapter(images(0)).shape[0] == 0  # a reader that waits holds up no call
        finally:
            gate.open.set()
    torch.testing.assert_close(ours.result(), read(plain, tmp_path / "plain"), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="threads have no priority of their own")
def test_only_the_learning_thread_gives_way(usual_priority):
    adapter = eager(convnet(), "tent", background=True)
    adapter(images())
    adapter.status()
    [(_, thread, niceness)] = usual_priority
    assert (thread != threading.get_native_id(), niceness) == (True, 19)


def test_calls_never_wait_and_work_is_dropped():
    adapter, gate = held_up(tipi.methods.DEFAULT, images(1))
    for seed in range(1, 50):
        assert adapter(images(1, seed=seed)).isfinite().all()
    gate.open.set()
    # One sample is in hand, and the latest 16 wait.
    assert adapter.status().skipped["learning fell behind"] == 50 - 1 - 16


@pytest.mark.parametrize("undo", ["reset", "load"])
def test_a_reset_or_a_load_discards_the_work_in_hand(undo, tmp_path):
    fresh = eager(Wrapped(Gate()), "tent")
    fresh.save(tmp_path / "fresh")
    adapter, gate = held_up("tent", images())
    job = adapter._worker.job
    adapter.reset() if undo == "reset" else adapter.load(tmp_path / "fresh")
    gate.open.set()
    job.result()
    assert adapter.status() == fresh.status()
    assert not changed(adapter, weights(fresh))


def test_a_refused_call_keeps_the_work_in_hand():
    adapter, gate = held_up("tent", images())
    with pytest.raises(RuntimeError, match="channels"):
        adapter(images()[:, :2])
    gate.open.set()
    assert (adapter.status().samples, adapter.status().updates) == (8, 1)


def test_the_threads_error_reaches_a_later_call_and_never_stops_a_save(tmp_path):
    adapter, gate = held_up("tent", images())
    gate.error = torch.OutOfMemoryError
    gate.open.set()
    adapter.save(tmp_path / "state")
    assert adapter.status().skipped == {"learning failed": 8}
    with pytest.raises(torch.OutOfMemoryError):
        adapter(images())
    gate.error = None
    adapter(images())
    assert adapter.status().updates == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_duplicate_holds_all_that_was_offered_and_goes_on_learning(duplicate):
    adapter, plain = eager(convnet(), "tent", background=True), eager(convnet(), "tent")
    play(adapter, stream(2)), play(plain, stream(2))
    twin = duplicate(adapter)
    twin(images(seed=9)), plain(images(seed=9))
    assert twin.status() == plain.status()
    assert not changed(twin, weights(plain))
    assert adapter.status().updates == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_process_goes_on_learning():
    adapter = eager(convnet(), "bn", background=True)
    adapter(images())
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            adapter(images(seed=1))
            os._exit(adapter.status().batches)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert adapter.status().batches == 1
