"""Small models and streams for the adapter's tests."""

import torch
from torch import nn

import tipi
from tipi.methods import METHODS, configure

# Settings under which each method learns visibly from an untrained model's unsure predictions.
EAGER = {
    "tipi-stream": {
        "window": 4,
        "effort": 1,
        "tolerance": 0,
        "image_drift": 0,
        "concentration_limit": 9,
    },
    "tipi": {"rate_per_sample": 0.01},
    "tipi-eata": {"rate_per_sample": 0.01, "entropy_margin": 1.1, "cosine_margin": 1.1},
    "tent": {"rate": 0.1},
    "eata": {"rate": 0.1, "entropy_margin": 1.1, "cosine_margin": 1.1},
    "sar": {"rate": 0.1, "entropy_margin": 1.1, "collapse_entropy": 0},
    "deyo": {"rate": 0.1, "entropy_margin": 1.1, "drop_margin": 0},
    "roid": {"rate": 0.1, "window": 4},
    "cotta": {"rate": 0.1, "teacher_momentum": 0.5, "confidence_gate": 1.1, "views": 2},
    "rotta": {"rate": 0.1, "optimizer": "sgd", "teacher_momentum": 0.5, "capacity": 6, "period": 6},
    "spa": {"rate": 0.1, "projector_ratio": 1},
    "zerosiam": {"rate": 0.1, "projector_ratio": 1},
    "t3a": {"supports": 3},
    "unmix-tns": {"reference_batch": 4},
}
ALL = list(METHODS)
# For what the adapter settles before any method runs, one method of each kind will do.
SOME = ("tipi-stream", "tipi", "t3a", "roid", "rotta")
LEARNERS = [name for name in ALL if configure(name).learns]
# These correct the logits from the head's input, and leave the model's tensors as they are.
ON_FEATURES = ("t3a", "neo", "lame")
# These normalise each sample in its own way, which no weights express: they refuse to export.
PER_SAMPLE = ("unmix-tns",)
EXPORTED = [name for name in ALL if name not in PER_SAMPLE]
ON_STATISTICS = ("bn", *PER_SAMPLE)
KEEP_THE_MODEL = ("source", *ON_FEATURES, *PER_SAMPLE)
KEEP_BATCHNORM_WEIGHTS = ("tipi-stream",)  # it learns an input filter in their place
LEARN_ALL_WEIGHTS = ("cotta",)
REMEMBER_ONLY_IMAGES = ("rotta",)  # so they refuse other arguments that have a row for each sample
CLASSES = 5


def eager(model, method, **options):
    return tipi.adapt(model, method, **EAGER.get(method, {}) | options)


def convnet(norm=nn.BatchNorm2d, *, outputs=CLASSES):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        norm(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, stride=2, padding=1),
        norm(8),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(8, outputs),
    )
    return model.eval()


class Wrapped(nn.Module):
    """A model whose output is `change(output, *other arguments)`."""

    def __init__(self, change, model=None):
        super().__init__()
        self.change, self.model = change, convnet() if model is None else model

    def forward(self, pixel_values, *args, **kwargs):
        return self.change(self.model(pixel_values), *args, **kwargs)


def images(samples=8, size=8, *, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(samples, 3, size, size, generator=generator) * 1.5 + 0.5


def stream(batches=3, samples=8):
    return [images(samples, seed=seed) for seed in range(batches)]


def play(adapter, batches=None):
    return torch.cat([adapter(x) for x in (stream() if batches is None else batches)])


def weights(module):
    """The model's tensors, without the rest of an adapter's state."""
    entries = module.state_dict().items()
    return {name: tensor.clone() for name, tensor in entries if not name.startswith("state.")}


def changed(module, before):
    """The names, as the user's model has them, of the tensors that differ from `before`."""
    now = weights(module)
    assert now.keys() == before.keys()
    return {n.removeprefix("network.model.") for n in now if not torch.equal(now[n], before[n])}


def assert_same_future(adapter, twin):
    """Two adapters hold the same state if they go on to give the same answers."""
    assert not changed(adapter, weights(twin))
    future = [images(seed=100), images(1, seed=101), images(seed=102), images(seed=103)]
    assert torch.equal(play(adapter, future), play(twin, future))
