"""NEO against a plain version of its formula."""

import pytest
import torch
from torch import nn
from zoo import Wrapped, convnet, images

import tipi

BATCHES = [images(samples, seed=seed).double() for seed, samples in enumerate([6, 1, 12, 3])]


def test_the_head_sees_features_less_the_mean_of_all_so_far():
    model, seen = convnet().double(), []
    adapter = tipi.adapt(model, "neo")
    for x in BATCHES:
        seen.append(model[:8](x))
        centre = torch.cat(seen).mean(0)
        torch.testing.assert_close(adapter(x), model[8](seen[-1] - centre))
    torch.testing.assert_close(adapter.predict(BATCHES[0]), model[8](seen[0] - centre))


def test_with_a_momentum_the_mean_moves_from_zero():
    model, centre = convnet().double(), 0
    adapter = tipi.adapt(model, "neo", momentum=0.1)
    for x in BATCHES:
        features = model[:8](x)
        centre = 0.9 * centre + 0.1 * features.mean(0)
        torch.testing.assert_close(adapter(x), model[8](features - centre))


def test_mistakes_are_named():
    with pytest.raises(tipi.TipiError, match="momentum must be at most 1"):
        tipi.adapt(convnet(), "neo", momentum=2)
    with pytest.raises(tipi.TipiError, match="neo needs a linear head"):
        tipi.adapt(Wrapped(lambda z: 2 * z), "neo")(images())
    with pytest.raises(tipi.TipiError, match="written as weights, because the head has no bias"):
        tipi.adapt(nn.Linear(4, 3, bias=False), "neo").export()
