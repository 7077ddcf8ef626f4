"""Handwritten digits, shifts of them, and a small model that is trained on the clean ones."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

_digits = load_digits()
_order = torch.randperm(len(_digits.images), generator=torch.Generator().manual_seed(0))
_x = torch.tensor(_digits.images / 16, dtype=torch.float32)[_order, None]
_y = torch.tensor(_digits.target)[_order]
SOURCE = _x[:300]
CLEAN, LABELS = _x[1000:1784], _y[1000:1784]
DARK, HAZY = 0.5 * CLEAN, 0.3 * CLEAN + 0.4


@cache
def trained(seed, norm=nn.BatchNorm2d):
    """In float64, since Adam blows float32's rounding up into another model on each kind of CPU."""
    torch.manual_seed(seed)
    layers = []
    for inputs, stride in ((1, 1), (16, 1), (16, 2)):
        layers += [nn.Conv2d(inputs, 16, 3, stride, 1), norm(16), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    for layer in model.double():
        getattr(layer, "reset_parameters", lambda: None)()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.arange(1000).repeat(10).split(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(_x[rows].double()), _y[rows]).backward()
        optimizer.step()
    return model.float().eval().requires_grad_(False)


def accuracy(logits, labels=LABELS):
    return 100 * (logits.argmax(1) == labels).float().mean()


def recovered(model, x, adapted):
    """The share of the accuracy that the shift cost, which adapting has won back."""
    clean, shifted = accuracy(model(CLEAN)), accuracy(model(x))
    assert clean - shifted > 10
    return (adapted - shifted) / (clean - shifted)
