"""Every method under every kind of call."""

import contextlib
import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import (
    ALL,
    CLASSES,
    EXPORTED,
    LEARN_ALL_WEIGHTS,
    LEARNERS,
    ON_FEATURES,
    REMEMBER_ONLY_IMAGES,
    Wrapped,
    assert_same_future,
    changed,
    convnet,
    eager,
    images,
    play,
    stream,
    weights,
)

import tipi
from tipi.common.trees import tensors_in
from tipi.methods import METHODS, Learner

pytestmark = pytest.mark.parametrize("method", ALL)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def twins(method, model=None, **options):
    """Two adapters with the same history."""
    pair = [eager(convnet() if model is None else model, method, **options) for _ in range(2)]
    for adapter in pair:
        play(adapter)
    return pair


def with_small_maps():
    model = convnet()
    return nn.Sequential(*model[:7], nn.BatchNorm2d(8), model[7], nn.BatchNorm1d(8), model[8])


@given(cuts=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), max_size=5))
def test_any_batch_and_image_sizes(method, cuts):
    adapter = eager(with_small_maps(), method)
    for samples, size in cuts:
        output = adapter(images(samples, size))
        assert output.shape == (samples, CLASSES)
        assert output.isfinite().all()
        assert not output.requires_grad
    assert adapter.status().samples == sum(samples for samples, _ in cuts)
    assert not any("non-finite" in reason for reason in adapter.status().skipped)


@pytest.fixture(scope="module")
def trained():
    """A model that tells four classes by their colour, which a lone sample's statistics erase."""
    torch.manual_seed(0)
    labels = torch.arange(128) % 4
    x = torch.randn(128, 3, 4, 4) + 2 * torch.eye(4)[labels, :3, None, None]
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.BatchNorm2d(8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model.eval(), x, labels


def test_lone_samples_are_classified(method, trained):
    model, x, labels = trained
    right = play(tipi.adapt(model, method), x.split(1)).argmax(1) == labels
    assert right.float().mean() > 0.95


def test_the_33rd_sample_at_batch_32(method, trained):
    model, x, labels = trained
    for last in range(32, 36):
        answers = play(tipi.adapt(model, method), [x[:32], x[last : last + 1]])
        assert answers[-1].argmax() == labels[last]


def test_an_empty_batch_changes_nothing(method):
    adapter, twin = twins(method)
    assert adapter(images(0)).shape == adapter.predict(images(0)).shape == (0, CLASSES)
    assert adapter.status() == twin.status()
    assert_same_future(adapter, twin)


def test_predict_changes_nothing(method):
    adapter, twin = twins(method)
    for x in (images(seed=7), images(1, seed=8), images(70, seed=9)):
        assert torch.equal(adapter.predict(x), adapter.predict(x))
    assert adapter.status() == twin.status()
    assert_same_future(adapter, twin)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_mode_makes_no_difference(method, context):
    def history(context):
        with context():
            adapter = eager(convnet(), method)
            answers = [play(adapter), adapter.predict(images()), play(adapter.fork())]
            adapter.reset()
            answers.append(play(adapter))
            adapter.load_state_dict(adapter.state_dict())
            adapter.double()
        return torch.cat([*answers, play(adapter)])

    assert torch.equal(history(context), history(contextlib.nullcontext))


@pytest.mark.parametrize(
    "habit",
    [
        nn.Module.eval,
        nn.Module.train,
        lambda adapter: nn.Sequential(adapter).train(),
        lambda adapter: adapter.requires_grad_(False),
    ],
)
def test_habits_change_nothing(method, habit):
    model = convnet()
    model[2] = nn.Dropout()
    adapter, twin = twins(method, model)
    habit(adapter)
    assert_same_future(adapter, twin)


def test_threads_take_turns(method):
    def dawdle(logits):
        time.sleep(0.001)
        return logits

    adapter, twin = twins(method, Wrapped(dawdle))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(adapter, [images()] * 8))
    expected = [twin(images()) for _ in range(8)]
    assert sorted(a.tolist() for a in answers) == sorted(e.tolist() for e in expected)
    assert_same_future(adapter, twin)


def test_the_caller_may_reuse_its_buffers(method):
    adapter, twin = twins(method)
    for x in (images(seed=5), images(1, seed=6), images(1, seed=7), images(1, seed=8)):
        twin(x.clone())
        adapter(x).fill_(torch.nan)
        x.fill_(torch.nan)
    assert_same_future(adapter, twin)


@settings(max_examples=6)
@given(
    bad=st.dictionaries(st.integers(0, 3), st.sampled_from([torch.nan, torch.inf, -torch.inf])),
    pixel=st.integers(0, 3 * 8 * 8 - 1),
)
def test_non_finite_rows_are_left_out(method, bad, pixel):
    adapter, twin = eager(convnet(), method), eager(convnet(), method)
    x = images(4)
    for row, value in bad.items():
        x[row].view(-1)[pixel] = value
    good = [row for row in range(4) if row not in bad]

    output = adapter(x)

    assert output[list(bad)].isnan().all()
    assert torch.equal(output[good], twin(x[good]))
    assert adapter.status().skipped.get("non-finite input", 0) == len(bad)
    assert_same_future(adapter, twin)


def test_a_nan_that_the_model_makes_spoils_only_its_own_row(method):
    model = nn.Sequential(
        Wrapped(lambda x: x / x.std((1, 2, 3), keepdim=True), nn.Identity()), convnet()
    )
    unfiltered = {"filter_rate": 0} if method == "tipi-stream" else {}  # black must stay black
    adapter, twin = twins(method, model, **unfiltered)
    x = images(seed=5)
    x[0] = 0  # a black frame
    output = adapter(x)
    assert output[0].isnan().all()
    torch.testing.assert_close(output[1:], twin(x[1:]))
    torch.testing.assert_close(play(adapter), play(twin))


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("value", [1e20, 3e38])
def test_an_overflow_leaves_later_answers_finite(method, samples, value):
    adapter = eager(convnet(), method)
    x = images(samples)
    x[0] = value
    adapter(x)
    assert play(adapter, [*images(4).split(1), *stream()]).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in adapter.state_dict().values())


@pytest.mark.parametrize("low", [-100, -torch.inf])
def test_extreme_logits(method, low):
    model = convnet()
    model[8].bias.data[:2] = torch.tensor([100, low])
    # An infinite weight cannot be one of those that learn.
    adapter = eager(model, method, **{"parameters": "norm"} if method in LEARN_ALL_WEIGHTS else {})
    assert play(adapter)[:, 2:].isfinite().all()
    assert "non-finite update" not in adapter.status().skipped


class Fuse:
    """Raises on the nth time that it is passed, forward or backward."""

    def __init__(self, error):
        self.error, self.left = error, None

    def __deepcopy__(self, memo):
        return self

    def burn(self, _=None):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                raise self.error

    def __call__(self, logits):
        self.burn()
        if logits.requires_grad:
            logits.register_hook(self.burn)
        return logits


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_step_leaves_no_trace(method, error):
    fuse = Fuse(error)
    options = {"steps": 2} if issubclass(METHODS[method], Learner) else {}
    adapter, twin = twins(method, Wrapped(fuse), **options)
    for passes in range(20):
        fuse.left = passes
        try:
            answer = adapter(images(seed=9))
            break
        except error:
            assert not changed(adapter, weights(twin))
            assert adapter.status() == twin.status()
    fuse.left = None
    assert passes > 0
    assert torch.equal(answer, twin(images(seed=9)))
    assert_same_future(adapter, twin)


def test_reset_equals_fresh(method):
    adapter, fresh = eager(convnet(), method), eager(convnet(), method)
    play(adapter, [*stream(), images(1)])
    adapter.reset()
    assert adapter.status() == fresh.status()
    assert_same_future(adapter, fresh)


def test_periodic_reset(method):
    adapter, plain = eager(convnet(), method, reset_every=3), eager(convnet(), method)
    fresh = weights(adapter)
    assert torch.equal(play(adapter), play(plain))
    assert not changed(adapter, fresh)
    assert torch.equal(adapter.predict(images()), eager(convnet(), method).predict(images()))
    assert adapter.status().samples == 24


def test_a_fork_has_its_own_state_over_the_same_frozen_weights(method):
    adapter, twin = twins(method)
    fork = adapter.fork()
    shared = fork.network.model[0].weight.data_ptr() == adapter.network.model[0].weight.data_ptr()
    assert shared == (method not in LEARN_ALL_WEIGHTS)
    assert_same_future(adapter.fork(), copy.deepcopy(twin))

    play(fork)
    fork.double().reset()
    assert_same_future(fork, eager(convnet(), method).double())
    assert_same_future(adapter, twin)


def test_forks_run_side_by_side(method):
    adapter, twin = twins(method)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(play, [adapter.fork(), adapter.fork(), adapter]))
    expected = play(twin)
    assert all(torch.equal(answer, expected) for answer in answers)


def test_to_moves_all_of_the_state(method):
    adapter, twin = twins(method)
    assert torch.allclose(
        adapter.double().predict(images()).float(), twin.predict(images()), atol=1e-5
    )
    assert play(adapter).dtype == torch.float64
    assert play(adapter.half()).dtype == torch.float16
    assert "non-finite update" not in adapter.status().skipped

    adapter.to("meta")
    held = [*tensors_in((adapter._state, adapter._origin)), *adapter.parameters()]
    assert all(tensor.is_meta for tensor in held)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_whole_life_on_a_device(method, device, tmp_path):
    adapter, resumed = (eager(convnet().to(device), method) for _ in range(2))
    assert play(adapter).device.type == device
    assert not adapter.status().skipped.keys() & {"non-finite update", "learning failed"}
    adapter.save(tmp_path / "state", exact=True)
    resumed.load(tmp_path / "state")
    x = images(1).to(device)
    torch.testing.assert_close(resumed.predict(x), adapter.predict(x))
    if method in EXPORTED:
        exported = adapter.export(per_sample=True)
        torch.testing.assert_close(exported(x), adapter.predict(x), atol=1e-2, rtol=1e-2)
    assert play(adapter.cpu()).isfinite().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_gradients_in_bfloat16_leave_the_state_in_float32(method, device):
    passes = set()
    model = Wrapped(lambda z: passes.add((z.dtype, torch.is_grad_enabled())) or z).to(device)
    adapter = eager(model, method, bfloat16=True)
    answers = play(adapter)
    assert answers.dtype == torch.float32
    assert answers.isfinite().all()
    assert ((torch.bfloat16, True) in passes) == (method in LEARNERS)
    assert (torch.bfloat16, False) not in passes
    assert all(t.dtype != torch.bfloat16 for t in tensors_in(adapter._state))


def test_a_pickled_adapter_goes_on(method):
    adapter, twin = twins(method)
    assert_same_future(pickle.loads(pickle.dumps(adapter)), twin)


def test_other_arguments_pass_through(method):
    def add(logits, offset, *, sign):
        return logits.add_(sign * offset)

    wrapped, twin = eager(Wrapped(add), method), eager(convnet(), method)
    if method in REMEMBER_ONLY_IMAGES:
        with pytest.raises(tipi.TipiError, match=f"^{method} needs images alone"):
            wrapped(images(), torch.zeros(8, 1), sign=1)
        return
    for x in stream():
        twin(x)
        wrapped(pixel_values=x, offset=torch.zeros(8, 1), sign=1)

    x, offset = images(seed=4), torch.zeros(8, 1)
    x[3] = offset[3] = torch.nan
    torch.testing.assert_close(wrapped(x, offset, sign=-1), twin(x), equal_nan=True)
    if method not in (*ON_FEATURES, "roid"):  # these rewrite the logits
        moved = wrapped.predict(x, torch.ones(8, 1), sign=-1)
        torch.testing.assert_close(moved, twin.predict(x) - 1, equal_nan=True)


def test_the_seed_alone_decides(method):
    state = torch.get_rng_state()
    model = convnet()
    torch.set_rng_state(state)
    first, again, other = (play(eager(model, method, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    draws = method in ("tipi", "tipi-eata", "deyo", "roid", "cotta", "rotta", "spa", "unmix-tns")
    assert torch.equal(first, other) != draws


def test_an_input_that_is_no_batch(method):
    for wrong in (images().numpy(), [], torch.tensor(1.0)):
        with pytest.raises(tipi.TipiError, match="tensor with a batch dimension"):
            eager(convnet(), method)(wrong)
