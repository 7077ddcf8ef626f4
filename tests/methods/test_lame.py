"""LAME against a plain version of its formulas."""

import itertools
import math

import pytest
import torch
from torch import nn

import tipi

AFFINITIES = ["rbf", "knn", "linear"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)).double()


def affinities(features, kind):
    points = [f / f.norm() for f in features]
    distances = [[math.dist(a, b) for b in points] for a in points]
    width = sum(max(sorted(row)[:5]) for row in distances) / len(points)
    found = features.new_zeros(len(points), len(points))
    for i, j in itertools.product(range(len(points)), repeat=2):
        found[i, j] = {
            "rbf": math.exp(-(distances[i][j] ** 2) / (2 * width**2)),
            "knn": distances[i][j] in sorted(distances[i])[1:6],
            "linear": points[i] @ points[j],
        }[kind]
    return found


@pytest.mark.parametrize("affinity", AFFINITIES)
@torch.no_grad()
def test_the_answers_are_the_fixed_point(model, affinity):
    adapter = tipi.adapt(model, "lame", affinity=affinity)
    for samples in (14, 3, 9):
        x = 3 * torch.randn(samples, 6).double()
        links, p = affinities(model[:2](x), affinity), model(x).softmax(1)
        y, energies = p, []
        while len(energies) < 3 or not math.isclose(*energies[-2:], rel_tol=1e-8):
            pull = links @ y
            y = ((p + 1e-10).log() + pull).softmax(1)
            energies.append((y * (y.log() - (p + 1e-10).log() - pull)).sum())
            if len(energies) == 100:
                break
        torch.testing.assert_close(adapter(x), y.log())


def test_a_lone_sample_gets_the_models_answer(model):
    x = torch.randn(1, 6).double()
    torch.testing.assert_close(tipi.adapt(model, "lame")(x), model(x))


@pytest.mark.parametrize("affinity", AFFINITIES)
def test_copies_of_one_frame_keep_its_class(model, affinity):
    x = torch.randn(1, 6).double().repeat(30, 1)
    answers = tipi.adapt(model, "lame", affinity=affinity)(x)
    assert answers.isfinite().all()
    assert torch.equal(answers.argmax(1), model(x).argmax(1))
