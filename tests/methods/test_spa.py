"""SPA against a slow, obvious version of its formulas, on torch's own optimisers."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence
from zoo import convnet, play

import tipi
from tipi.methods import spa

MEAN, STD = torch.tensor([[0.25, 0.5, 0.75], [0.125, 0.25, 0.5]]).double()[..., None, None]


def pixels(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed)).double()


def seeded():
    return torch.Generator().manual_seed(0)


def transformer():
    """It has what marks one: LayerNorm, and no BatchNorm."""
    model = convnet(lambda c: nn.Identity())
    model[7] = nn.Sequential(nn.Flatten(), nn.LayerNorm(8))
    return model


@pytest.mark.parametrize(
    ("build", "rate", "projector_rate", "chance", "share"),
    [(transformer, 0.01, 0.05, 0.2, 0.4), (convnet, 0.0025, 0.025, 0.1, 0.1)],
)
def test_it_follows_its_formulas(monkeypatch, build, rate, projector_rate, chance, share):
    # Each view starts from the same draws here and in the adapter.
    drop, add = spa.drop_low_frequencies, spa.add_noise
    monkeypatch.setattr(spa, "drop_low_frequencies", lambda x, p, _: drop(x, p, seeded()))
    monkeypatch.setattr(spa, "add_noise", lambda x, roots, _: add(x, roots, seeded()))
    noise = torch.randn(3, 28, 28, generator=seeded()).double()

    model = build().double()
    model[8].weight.data *= 4
    adapter = tipi.adapt(model, "spa", normalization=(MEAN, STD))
    model = copy.deepcopy(model).train()
    norms = [m for m in model.modules() if isinstance(m, nn.LayerNorm | nn.BatchNorm2d)]
    projector = torch.eye(8).double().requires_grad_()
    a = torch.full((14, 14), share**0.5, dtype=torch.float64, requires_grad=True)
    groups = [  # a batch of 16 has a quarter of the authors' rates
        {"params": [p for norm in norms for p in norm.parameters()], "lr": rate / 4},
        {"params": [projector], "lr": projector_rate / 4},
        {"params": [a], "lr": 1, "maximize": True},
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9)

    shares_kept = []
    for seed in range(5):
        image = pixels(16, 3, 28, 28, seed=seed)
        clean = model((image - MEAN) / STD).detach()
        torch.testing.assert_close(adapter((image - MEAN) / STD), clean, atol=1e-9, rtol=0)

        x, blend = 2 * image - 1, torch.kron(a**2, torch.ones(2, 2))
        optimizer.zero_grad()
        for view in drop(x, chance, seeded()), ((1 - blend) * x + blend * noise).clamp(-1, 1):
            logits = model[8](model[:8](((view + 1) / 2 - MEAN) / STD) @ projector.T)
            kept = clean.softmax(1).amax(1) > logits.softmax(1).amax(1)
            divergences = kl_divergence(Categorical(logits=clean), Categorical(logits=logits))
            divergences[kept].mean().backward()
            shares_kept.append(kept.double().mean())
        optimizer.step()
        a.data = (a * (share / (a**2).mean()).sqrt()).clamp(-1, 1).detach()
    assert any(0 < kept < 1 for kept in shares_kept)
    assert adapter.status().updates == 5


@pytest.mark.parametrize(
    ("size", "reach"), [((224, 224), (22, 22)), ((32, 32), (3, 3)), ((45, 27), (4, 2))]
)
def test_the_first_view_drops_low_frequencies_and_leaves_the_rest(size, reach):
    x = pixels(32, 3, *size)
    gain = torch.fft.fft2(spa.drop_low_frequencies(x, 0.2, seeded())) / torch.fft.fft2(x)
    dropped = gain.abs() < 0.5
    torch.testing.assert_close(gain, (~dropped).to(gain))  # so the phase is kept

    low = torch.zeros(size, dtype=torch.bool)
    for row, column in itertools.product(*(range(-n, n + 1) for n in reach)):
        low[row, column] = True
    assert torch.equal(dropped.any(0).any(0), low)
    assert dropped[..., low].double().mean() == pytest.approx(0.2, abs=0.04)
    assert not torch.equal(dropped[0], dropped[1])
    assert not torch.equal(dropped[:, 0], dropped[:, 1])


@pytest.mark.parametrize(("size", "patch"), [((224, 224), (16, 16)), ((32, 45), (2, 3))])
def test_the_second_view_has_one_share_for_each_patch_and_one_noise_for_the_batch(size, patch):
    x, roots = pixels(2, 3, *size), torch.zeros(14, 14).double()
    roots[-1, 0] = -1
    view = spa.add_noise(x, roots, seeded())
    inside = torch.zeros(size, dtype=torch.bool)
    inside[-patch[0] :, : patch[1]] = True
    assert torch.equal(view != x, inside.expand_as(x))
    torch.testing.assert_close(view[0, :, inside], view[1, :, inside])
    assert view.abs().max() <= 1


def test_a_stream_may_change_its_size():
    adapter = tipi.adapt(convnet(), "spa")
    sizes = [(32, 32), (5, 7), (50, 33)]
    assert play(adapter, [pixels(8, 3, *size) for size in sizes]).isfinite().all()
    assert adapter.status().updates == 3


@pytest.mark.parametrize("name", ["mask_ratio", "noise_ratio"])
def test_a_share_above_one_is_refused(name):
    with pytest.raises(tipi.TipiError, match=f"{name} must be at most 1"):
        tipi.adapt(convnet(), "spa", **{name: 1.5})
