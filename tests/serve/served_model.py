"""A tiny classifier, in a file of its own so that `tipi serve` can load it in another process."""

import torch
from torch import nn

from tipi.models import Preprocessing, Pretrained


def model(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        module = nn.Sequential(
            *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 7)),
        )
    with torch.no_grad():
        module[-1].weight *= 30  # confident enough for the methods that filter by entropy
    labels = tuple(f"class {index}" for index in range(7))
    return Pretrained(module.eval(), Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3), labels)
