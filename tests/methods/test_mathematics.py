"""Losses, optimisers and statistics, against torch's own and against the paper."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from zoo import convnet, eager, images, play, stream

import tipi
from tipi.core.normalization import Normalization
from tipi.core.optimizers import OptimizerState
from tipi.methods.augmentations import augment, shuffle_tiles
from tipi.methods.transformations import Ball, Finite, Search
from tipi.tasks import TASKS
from tipi.tasks.outputs import OutputParser, Prediction


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def read(scores, task="classification"):
    return Prediction(scores, scores, OutputParser(TASKS[task]()))


def divergence(kind, perturbed, clean):
    return perturbed.divergence(kind, clean)


@pytest.mark.parametrize(
    ("task", "shape", "family"),
    [
        ("classification", (4, 5), lambda z: Categorical(logits=z)),
        ("dense", (4, 5, 2, 3), lambda z: Categorical(logits=z.movedim(1, -1))),
        ("multilabel", (4, 5), lambda z: Bernoulli(logits=z)),
        ("multilabel", (4,), lambda z: Bernoulli(logits=z)),
        ("regression", (4, 5), lambda z: Normal(z, 1)),
    ],
)
def test_losses_are_those_of_the_tasks_distribution(task, shape, family):
    a, b = random(*shape), random(*shape, seed=1) / 4
    perturbed, clean = read(a, task), read(b, task)

    def check(ours, theirs):
        torch.testing.assert_close(ours, theirs.reshape(4, -1).mean(1))

    check(divergence("reverse-kl", perturbed, clean), kl_divergence(family(a), family(b)))
    check(divergence("forward-kl", perturbed, clean), kl_divergence(family(b), family(a)))
    if task != "regression":
        check(perturbed.entropy(), family(a).entropy())


def test_jensen_shannon():
    a, b = random(4, 5), random(4, 5, seed=1)
    expected = torch.tensor(jensenshannon(a.softmax(1), b.softmax(1), axis=1) ** 2)
    torch.testing.assert_close(divergence("jensen-shannon", read(a), read(b)), expected)


def test_large_regression_outputs_have_no_unit():
    a, b = random(4, 5) + 9, random(4, 5, seed=1) + 9
    metres, millimetres = (
        divergence("reverse-kl", read(a * unit, "regression"), read(b * unit, "regression"))
        for unit in (1, 1000)
    )
    torch.testing.assert_close(metres, millimetres)


@pytest.mark.parametrize("kind", ["reverse-kl", "forward-kl", "jensen-shannon"])
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_the_clean_prediction_is_gradient_blocked(kind, task):
    a, b = random(4, 5).requires_grad_(), random(4, 5, seed=1).requires_grad_()
    divergence(kind, read(a, task), read(b, task)).sum().backward()
    assert a.grad.abs().sum() > 0
    assert b.grad is None


@given(seed=st.integers(0, 999), kind=st.sampled_from(["reverse-kl", "forward-kl"]))
def test_proposition_1(seed, kind):
    truth, clean, perturbed = (3 * random(50, 5, seed=seed + n) for n in range(3))

    def loss(logits):
        return (truth.softmax(1) - logits.softmax(1)).abs().sum(1)

    invariance = divergence(kind, read(perturbed), read(clean))
    assert (loss(clean) <= (2 * invariance).sqrt() + loss(perturbed)).all()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        ("nesterov", lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1)),
    ],
)
def test_optimisers_are_torchs(name, make):
    ours, theirs, state = random(6), nn.Parameter(random(6)), OptimizerState()
    optimizer = make([theirs])
    for seed in range(5):
        theirs.grad = random(6, seed=seed) * 1e-6**seed
        direction, state = state.direction(name, theirs.grad)
        ours = ours - 0.1 * direction
        optimizer.step()
    torch.testing.assert_close(ours, theirs.detach())


def search(x, loss):
    return Search(x, loss, torch.Generator().manual_seed(0))


@given(steps=st.integers(0, 5), radius=st.floats(0.001, 1))
def test_the_search_stays_in_the_ball(steps, radius):
    x = random(3, 20)
    worst = Ball(radius, steps).worst(search(x, lambda y: y.sin().sum(1)))
    assert radius / 2 < (worst - x).abs().max() <= radius * (1 + 1e-9)


def test_pgd_finds_the_corner_that_maximises_a_linear_loss():
    x, slope = random(3, 20), random(3, 20, seed=1)
    worst = Ball(0.1, 4).worst(search(x, lambda y: (slope * y).sum(1)))
    torch.testing.assert_close(worst, x + 0.1 * slope.sign())


def test_a_finite_set_gives_each_sample_its_own_worst():
    x = random(6, 1)
    worst = Finite([torch.Tensor.neg_, lambda y: y]).worst(search(x, lambda y: y[:, 0]))
    assert torch.equal(worst, random(6, 1).abs())


def test_bn_with_a_prior():
    layer, x = nn.BatchNorm2d(3).eval(), images(4)
    layer.running_mean += 1
    mean = 0.75 * layer.running_mean + 0.25 * x.mean((0, 2, 3))
    variance = 0.75 * layer.running_var + 0.25 * x.var((0, 2, 3))
    adapter = tipi.adapt(layer, "bn", prior=12)
    adapter(images(seed=3))  # nothing carries over
    torch.testing.assert_close(adapter(x), nn.functional.batch_norm(x, mean, variance))


def test_lone_samples_find_the_variance_between_them():
    adapter = tipi.adapt(nn.BatchNorm1d(200), "bn")
    play(adapter, (3 * random(400, 200) + 5).split(1))
    layer = adapter.network.model
    assert layer.running_mean.mean() == pytest.approx(5, rel=0.02)
    assert layer.running_var.mean() == pytest.approx(9, rel=0.05)


def test_drift_is_in_standard_deviations():
    adapter = tipi.adapt(nn.BatchNorm1d(4), "bn")
    assert adapter.status().drift == 0
    play(adapter, [random(4000, 4) + 2] * 80)
    assert adapter.status().drift == pytest.approx(2, abs=0.05)
    assert tipi.adapt(convnet(), "source").status().drift is None


def test_the_perturbed_pass_has_statistics_of_its_own():
    def running_mean(method, **options):
        adapter = eager(convnet(), method, **options)
        play(adapter)
        return adapter.network.model[1].running_mean

    shifted = {"transformations": lambda x: x + 5}
    torch.testing.assert_close(running_mean("tipi", **shifted), running_mean("bn"))
    shared = running_mean("tipi", separate_statistics=False, **shifted)
    assert (shared - running_mean("bn")).abs().max() > 0.5


def test_shuffled_tiles_are_the_same_tiles_in_an_order_for_each_image():
    x = torch.arange(16.0).view(4, 4).repeat_interleave(2, 0).repeat_interleave(3, 1)
    shuffled = shuffle_tiles(x.expand(2, 1, 8, 12), torch.Generator().manual_seed(0))
    orders = shuffled[:, :, ::2, ::3]
    assert torch.equal(shuffled, orders.repeat_interleave(2, 2).repeat_interleave(3, 3))
    assert torch.equal(orders.flatten(1).sort().values, torch.arange(16.0).expand(2, 16))
    assert not torch.equal(orders[0], orders[1])


def test_augmentations_work_on_pixels_whatever_the_normalization():
    pixels = stream(1)[0].sigmoid()
    normalization = Normalization.of(((0.4, 0.5, 0.6), (0.2, 0.25, 0.3)))
    mean, std = normalization.like(pixels)
    plain = augment(pixels, None, torch.Generator().manual_seed(0))
    normalised = augment((pixels - mean) / std, normalization, torch.Generator().manual_seed(0))
    torch.testing.assert_close(normalised * std + mean, plain)
    assert not torch.allclose(plain, pixels, atol=0.1)
