"""The samples that wait to be learned from."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tipi.core.inputs import ModelInputs
from tipi.core.rows import Rows, concatenate, select
from tipi.core.state import HELD
from tipi.methods.step import Memory
from tipi.tasks.outputs import Prediction


@dataclass(frozen=True)
class Samples:
    """Inputs, with what the adapter answered for them."""

    labels: Tensor
    entropies: Tensor
    inputs: list[Rows]
    """The call's input, then its other arguments that have a row for each sample."""

    @classmethod
    def of(cls, call: ModelInputs, answer: Prediction) -> Self:
        return cls(answer.class_mix().argmax(1), answer.entropy(), [call.x, *call.rows[1:]])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        inputs = [select(part, rows) for part in self.inputs]
        return type(self)(self.labels[rows], self.entropies[rows], inputs)

    def call(self, like: ModelInputs) -> ModelInputs:
        """These samples, with the arguments that `like` gives to the batch as a whole."""
        return like.with_rows(*self.inputs)

    def after(self, earlier: Samples | None) -> Self:
        """Both sets in one. Earlier samples are dropped if they cannot share a batch with these."""
        if earlier is None or len(earlier.inputs) != len(self.inputs):
            return self
        pairs = [_cropped(*pair) for pair in zip(earlier.inputs, self.inputs, strict=True)]
        if not all(pairs):
            return self
        labels, entropies = (earlier.labels, self.labels), (earlier.entropies, self.entropies)
        return type(self)(torch.cat(labels), torch.cat(entropies), list(map(concatenate, pairs)))

    def best(self, count: int) -> Self:
        """The surest sample of each predicted class, then the next, and so on."""
        order = self.entropies.argsort(stable=True)
        labels = self.labels[order]
        rank = (labels[:, None] == labels).tril(-1).sum(1)
        return self[order[rank.argsort(stable=True)[:count]]]


def put(memory: Memory, shelf: str, samples: Samples) -> None:
    tensors = (samples.labels, samples.entropies, *samples.inputs)
    memory.update({f"{HELD} {shelf} {index}": t for index, t in enumerate(tensors)})


def take(memory: Memory, shelf: str) -> Samples | None:
    names = (f"{HELD} {shelf} {index}" for index in itertools.count())
    tensors = [memory.pop(name) for name in itertools.takewhile(memory.__contains__, names)]
    return Samples(tensors[0], tensors[1], tensors[2:]) if tensors else None


def waiting(memory: Memory, shelf: str) -> int:
    return len(memory.get(f"{HELD} {shelf} 0", ()))


def _cropped(first: Rows, second: Rows) -> tuple[Rows, ...]:
    """The middle of two images, or the start of two sequences, in one shape. Or neither."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return () if torch.is_tensor(first) or torch.is_tensor(second) else (first, second)
    if (first.ndim, first.dtype) != (second.ndim, second.dtype):
        return ()
    pair, images = [first, second], first.ndim >= 4
    for axis in range(1, first.ndim):
        short, long = sorted(x.shape[axis] for x in pair)
        if images and long > 2 * short:
            return ()
        pair = [x.narrow(axis, images * (x.shape[axis] - short) // 2, short) for x in pair]
    return tuple(pair)
