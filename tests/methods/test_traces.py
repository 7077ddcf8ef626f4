"""Agreement, in float64, with the logits of the original authors' programs."""

import numpy as np
import pytest
import torch

import tipi
from tipi.methods import transformations
from tipi.models import load_model

ADAM_TIPI = {"optimizer": "adam", "rate_per_sample": 0.001 / 16, "entropy_weight": 0}
TRACES = {
    "source": ("source", {}),
    "bn": ("bn", {}),
    "tent": ("tent", {"optimizer": "adam", "rate": 0.001}),
    "tipi_sgd_entropy": ("tipi", {"rate_per_sample": 0.01 / 16}),
    "tipi_adam": ("tipi", ADAM_TIPI),
    "tipi_adam_forward_kl": ("tipi", ADAM_TIPI | {"divergence": "forward-kl"}),
    "t3a": ("t3a", {"supports": 5}),
    "eta": ("eata", {"rate": 0.01}),
    "sar": ("sar", {"rate": 0.01, "collapse_entropy": 0}),
}


@pytest.mark.parametrize("trace", TRACES)
def test_matches_the_authors(trace, shared, monkeypatch):
    reference = np.load(shared / "reference/traces.npz")
    source = load_model("cifar10-resnet20", shared / "data/weights/cifar10_resnet20.safetensors")
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    stream = torch.from_numpy((reference["images"] / 255 - mean) / std).permute(0, 3, 1, 2)
    starts = iter(torch.from_numpy(reference["start"] / 255).split(16))
    monkeypatch.setattr(transformations, "uniform", lambda x, generator: next(starts))

    method, options = TRACES[trace]
    adapter = tipi.adapt(source.module.double(), method, **options)
    logits = torch.cat([adapter(x) for x in stream.split(16)])

    np.testing.assert_allclose(logits, reference[trace], rtol=0, atol=1e-6)
