"""The samples that wait to be learned from."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tipi.methods.losses import entropy
from tipi.methods.step import HELD, Memory
from tipi.methods.stream.classes import class_mixes
from tipi.network.call import Call
from tipi.network.outputs import Prediction
from tipi.network.trees import tensors_in


@dataclass(frozen=True)
class Samples:
    """Inputs, with what the adapter answered for them."""

    labels: Tensor
    entropies: Tensor
    inputs: list[Tensor]
    """The call's input, then its other arguments that have a row for each sample."""

    @classmethod
    def of(cls, call: Call, answer: Prediction) -> Self:
        rest = [t for t in tensors_in((call.args, call.kwargs)) if t.shape[:1] == (len(call),)]
        return cls(class_mixes(answer).argmax(1), entropy(answer), [call.x, *rest])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.labels[rows], self.entropies[rows], [t[rows] for t in self.inputs])

    def call(self, like: Call) -> Call:
        """These samples, with the arguments that `like` gives to the batch as a whole."""
        inputs = iter(self.inputs[1:])
        rebuilt = like.map_rows(lambda t: t if t is like.x else next(inputs))
        return replace(rebuilt, x=self.inputs[0])

    def after(self, earlier: Samples | None) -> Self:
        """Both sets in one. Earlier samples are dropped if they cannot share a batch with these."""
        if earlier is None or len(earlier.inputs) != len(self.inputs):
            return self
        pairs = [_cropped(*pair) for pair in zip(earlier.inputs, self.inputs, strict=True)]
        if not all(pairs):
            return self
        labels, entropies = (earlier.labels, self.labels), (earlier.entropies, self.entropies)
        return type(self)(torch.cat(labels), torch.cat(entropies), [torch.cat(p) for p in pairs])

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


def _cropped(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """The middle of two images, or the start of two sequences, in one shape. Or neither."""
    if (first.ndim, first.dtype) != (second.ndim, second.dtype):
        return ()
    pair, images = [first, second], first.ndim >= 4
    for axis in range(1, first.ndim):
        short, long = sorted(x.shape[axis] for x in pair)
        if images and long > 2 * short:
            return ()
        pair = [x.narrow(axis, images * (x.shape[axis] - short) // 2, short) for x in pair]
    return tuple(pair)
