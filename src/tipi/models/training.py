"""Supervised training of any image classifier."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tipi.common.errors import TipiError
from tipi.common.problem_types import declare_task
from tipi.common.recall import balanced_accuracy, recall_by_class
from tipi.data.dataset import Dataset, Indices, Pixels
from tipi.data.threads import in_order
from tipi.models.preprocessing import Preprocessing

WEIGHT_DECAY = 0.05
STATISTICS_BATCHES = 30


@dataclass(frozen=True, kw_only=True)
class Training:
    epochs: int = 10
    batch_size: int = 64
    rate: float = 3e-3
    """AdamW's peak rate, on a one-cycle schedule."""
    held_out: float = 0.1
    """The fraction of each class that is kept from training, to measure accuracy on."""
    shift: float = 0.125
    """Each image is moved at random by up to this fraction of its size."""
    flip: bool = False
    """Mirror half of the images. That helps with objects, and is wrong for digits and text."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, remedy in (
            ("epochs", self.epochs >= 1, "1 or more"),
            ("batch_size", self.batch_size >= 2, "2 or more"),
            ("rate", 0 < self.rate < math.inf, "a number above 0"),
            ("held_out", 0 <= self.held_out < 1, "a fraction from 0 up to, but not, 1"),
            ("shift", 0 <= self.shift < 1, "a fraction from 0 up to, but not, 1"),
            ("seed", 0 <= self.seed < 2**63, "a whole number from 0"),
        ):
            if not is_valid:
                raise TipiError(f"{name} is {getattr(self, name)}; give {remedy}")


@dataclass(frozen=True)
class Epoch:
    loss: float
    accuracy: float | None
    """On the held-out images, if there are any, as is all that follows."""
    balanced_accuracy: float | None = None
    recall: dict[int, float] = field(default_factory=dict)
    """By class index. A class with no held-out image is left out."""
    images: dict[int, int] = field(default_factory=dict)
    """How many images each recall is measured on."""


def train(
    module: nn.Module,
    dataset: Dataset,
    preprocessing: Preprocessing,
    settings: Training | None = None,
    *,
    on_step: Callable[[int, int], None] | None = None,
    on_epoch: Callable[[int, Epoch], None] | None = None,
) -> list[Epoch]:
    """Train `module` in place, on the device it is on, and leave it in evaluation mode.

    Images are read a batch at a time. `on_step` is told the steps done and their total.
    """
    settings = settings or Training()
    rng = np.random.default_rng(settings.seed)
    learned, held_out = split(dataset.labels, settings.held_out, rng)
    if len(learned) < 2:
        raise TipiError(f"there are {len(learned)} images to train on; give at least 2")
    batch_size = min(settings.batch_size, len(learned))
    steps = len(learned) // batch_size  # a last batch of one image would break BatchNorm
    total = steps * settings.epochs
    device, highest = next(module.parameters()).device, dataset.labels.max()

    def inputs(indices: Indices, *, augment: bool = False) -> Tensor:
        images = in_order(lambda index: preprocessing.fit(dataset.images[index]), map(int, indices))
        batch = [_augmented(image, settings, rng) if augment else image for image in images]
        return preprocessing.tensor(np.stack(batch)).to(device)

    def labels(indices: Indices) -> Tensor:
        return torch.as_tensor(dataset.labels[indices], dtype=torch.int64, device=device)

    def shuffled() -> Indices:
        return rng.permutation(learned)[: steps * batch_size].reshape(steps, batch_size)

    @torch.no_grad()
    def scored(loss: float) -> Epoch:
        if not len(held_out):
            return Epoch(loss, None)
        answers = [
            logits(module, inputs(batch)).argmax(1)
            for batch in _batches(held_out, settings.batch_size)
        ]
        truth = dataset.labels[held_out]
        correct = torch.cat(answers).cpu().numpy() == truth
        return Epoch(
            loss,
            float(correct.mean()),
            balanced_accuracy(truth, correct),
            recall_by_class(truth, correct),
            dict(Counter(truth.tolist())),
        )

    optimizer = _optimizer(module, settings.rate)
    history = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(settings.seed)  # for dropout
        for epoch in range(settings.epochs):
            module.train()
            losses = []
            for step, batch in enumerate(shuffled(), epoch * steps):
                for group in optimizer.param_groups:
                    group["lr"] = settings.rate * _one_cycle((step + 0.5) / total)
                scores = logits(module, inputs(batch, augment=True))
                if highest >= scores.shape[1]:
                    raise TipiError(
                        f"the data has label {highest} but the model has {scores.shape[1]} "
                        "classes; give it more, or renumber the labels with dataset.named()"
                    )
                loss = F.cross_entropy(scores, labels(batch))
                if not loss.isfinite():
                    raise TipiError(f"training diverged at step {step + 1}; lower the rate")
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                if on_step:
                    on_step(step + 1, total)
            if epoch == settings.epochs - 1:
                # The running statistics lag behind the weights, badly so after a short run.
                plain = map(inputs, shuffled()[:STATISTICS_BATCHES])
                torch.optim.swa_utils.update_bn(plain, module)
            module.eval()
            history.append(scored(float(np.mean(losses))))
            if on_epoch:
                on_epoch(epoch + 1, history[-1])
    optimizer.zero_grad()
    declare_task(module, "classification")  # whatever it was before the cross-entropy
    return history


def split(labels: Indices, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Indices to train on and to hold out. Every class keeps at least one image to train on."""
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        held[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def logits(module: nn.Module, x: Tensor) -> Tensor:
    output = module(x)
    return getattr(output, "logits", output)  # type: ignore[no-any-return]


def _optimizer(module: nn.Module, rate: float) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate)


def _one_cycle(progress: float) -> float:
    """Up for the first fifth of the run, then down to zero. (torch's fails on very short runs.)"""
    return min(progress / 0.2, (1 - progress) / 0.8)


def _augmented(pixels: Pixels, settings: Training, rng: np.random.Generator) -> Pixels:
    for axis, length in enumerate(pixels.shape[:2]):
        reach = int(settings.shift * length)
        moved = np.arange(length) + rng.integers(-reach, reach + 1)
        pixels = pixels.take(moved, axis, mode="clip")  # the edge repeats
    return pixels[:, ::-1] if settings.flip and rng.random() < 0.5 else pixels


def _batches(indices: Indices, size: int) -> Iterator[Indices]:
    return (indices[start : start + size] for start in range(0, len(indices), size))
