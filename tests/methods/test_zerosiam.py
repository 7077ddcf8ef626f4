"""ZeroSiam against a slow, obvious version of its formulas, on torch's own optimiser."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence
from zoo import CLASSES, Wrapped, convnet, images, stream

import tipi


def small_model(norm):
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(192, 8), norm(8), nn.Linear(8, CLASSES)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("temperature", [1, 2])
@pytest.mark.parametrize(
    ("norm", "samples", "options", "rate", "projector_rate"),
    [
        (nn.LayerNorm, 16, {}, 0.005 / 4, 0.005 / 4),
        (nn.LayerNorm, 1, {}, 0.005 / 32, 0.005 / 32),
        (nn.BatchNorm1d, 64, {}, 0.0025, 0.025),
        (nn.BatchNorm1d, 16, {}, 0.0025 / 2, 0.025 / 2),
        (nn.BatchNorm1d, 16, {"rate": 0.1, "projector_ratio": 2}, 0.1, 0.2),
    ],
)
def test_it_follows_its_formulas(norm, samples, options, rate, projector_rate, temperature):
    model = small_model(norm)
    adapter = tipi.adapt(Wrapped(lambda z: z / temperature, model), "zerosiam", **options)
    projector = torch.eye(8).double().requires_grad_()
    groups = [{"params": model[2].parameters()}, {"params": [projector], "lr": projector_rate}]
    optimizer = torch.optim.SGD(groups, lr=rate, momentum=0.9)

    for x in stream(4, samples):
        features = model[:3](x.double())
        logits = model[3](features).detach() / temperature
        torch.testing.assert_close(adapter(x.double()), logits, atol=1e-10, rtol=0)
        p = Categorical(logits=model[3](features @ projector.T) / temperature)
        q = Categorical(logits=logits)
        optimizer.zero_grad()
        (p.entropy() + kl_divergence(p, q) + kl_divergence(q, p)).mean().backward()
        optimizer.step()
    assert adapter.status().updates == 4


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_step_takes_one_pass(bfloat16):
    adapter, passes = tipi.adapt(convnet(), "zerosiam", bfloat16=bfloat16), []
    adapter(images())  # the first call also probes the model
    adapter.network.model[0].register_forward_hook(lambda *_: passes.append(1))
    adapter(images())
    assert len(passes) == 1
