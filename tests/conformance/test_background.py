"""Learning in the background, under every method."""

import copy
import threading

import pytest
import torch
from zoo import ALL, Wrapped, changed, convnet, eager, images, stream, weights

import tipi


def wait(adapter):
    """Let the thread finish, and an empty call take over what it learned."""
    adapter._learner.job.exception()
    adapter(images(0))


class Gate:
    """Holds up, or fails, the passes that the learning thread makes."""

    def __init__(self, error=None):
        self.open, self.error = threading.Event(), error

    def __deepcopy__(self, memo):
        return self

    def __call__(self, logits):
        if threading.current_thread() is not threading.main_thread():
            assert self.open.wait(60)
            if self.error:
                raise self.error
        return logits


@pytest.mark.parametrize("method", ALL)
def test_a_thread_that_keeps_up_learns_what_a_plain_adapter_does(method):
    adapter, plain = eager(convnet(), method, background=True), eager(convnet(), method)
    for x in stream():
        x[0] = torch.nan
        torch.testing.assert_close(adapter(x), plain.predict(x), equal_nan=True)
        plain(x)
        wait(adapter)
    assert not changed(adapter, weights(plain))
    assert adapter.status() == plain.status()
    for other in (adapter.fork(), copy.deepcopy(adapter)):
        assert torch.equal(other(images()), plain.predict(images()))


def test_calls_never_wait_and_work_is_dropped():
    gate = Gate()
    adapter = tipi.adapt(Wrapped(gate), background=True)
    for seed in range(50):
        assert adapter(images(1, seed=seed)).isfinite().all()
    gate.open.set()
    # One sample is in hand, and the latest 16 wait.
    assert adapter.status().skipped == {"learning fell behind": 50 - 1 - 16}


def test_a_reset_discards_the_work_in_hand():
    gate = Gate()
    adapter = eager(Wrapped(gate), "tent", background=True)
    fresh = weights(adapter)
    adapter(images())
    job = adapter._learner.job
    adapter.reset()
    gate.open.set()
    job.result()
    adapter(images(0))
    assert not changed(adapter, fresh)


def test_the_threads_error_reaches_a_later_call():
    gate = Gate(torch.OutOfMemoryError)
    gate.open.set()
    adapter = eager(Wrapped(gate), "tent", background=True)
    adapter(images())
    with pytest.raises(torch.OutOfMemoryError):
        wait(adapter)
    gate.error = None
    adapter(images())
    wait(adapter)
    assert adapter.status().updates == 1
