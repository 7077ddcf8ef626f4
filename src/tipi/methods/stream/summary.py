"""What is kept of `source_data`: the moments of its samples, and of each predicted class."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.core.copying import cast_like
from tipi.core.network import Network
from tipi.core.statistics import RUNNING
from tipi.methods.step import Step
from tipi.methods.stream.moments import NormLayers

_empty = partial(torch.zeros, 0)


@dataclass(frozen=True, kw_only=True)
class SourceSummary:
    """Without source data every field is empty."""

    moments: Tensor = field(default_factory=_empty)
    classes: Tensor = field(default_factory=_empty)
    """Those that were predicted for more than one sample."""
    offsets: Tensor = field(default_factory=_empty)
    """From `moments` to each of those classes' own."""
    reliability: Tensor = field(default_factory=_empty)
    """How much of each offset to believe, given its number of samples."""
    checksums: Tensor = field(default_factory=_empty)
    """Of the model's tensors, since a summary does not outlive further training."""

    @classmethod
    def of(cls, network: Network, source: Iterable[Step]) -> Self:
        sums, counts = dict[int, Tensor](), Counter[int]()
        layers = NormLayers(network, network.state.snapshot())
        for step in source:
            run = torch.no_grad()(step.run)
            labels = run(RUNNING).class_mix().argmax(1)
            for label, count in Counter(labels.tolist()).items():
                with layers.measuring() as moments:
                    run(RUNNING, rows=labels == label)
                sums[label] = sums.get(label, 0) + count * moments()
                counts[label] += count
        if not counts:
            raise TipiError(
                "source_data is empty; give a few hundred clean inputs, or leave it out"
            )
        overall = torch.stack([*sums.values()]).sum(0) / counts.total()
        classes = [label for label, count in counts.items() if count > 1]
        offsets = [sums[label] / counts[label] - overall for label in classes]
        return cls(
            moments=overall,
            classes=overall.new_tensor(classes).long(),
            offsets=torch.stack([overall, *offsets])[1:],
            reliability=overall.new_tensor([1 - 1 / counts[label] for label in classes]),
            checksums=_checksums(network),
        )

    @classmethod
    def carried_by(cls, network: Network) -> Self:
        """The one that a model from `tipi train` has, unless its weights have changed since."""
        now = _checksums(network)
        summary = cls(**cast_like(now, getattr(network.model, "source_summary", {})))
        current = summary.checksums.shape == now.shape and summary.checksums.allclose(now, 5e-3)
        return summary if current else cls()

    def target(self, layers: NormLayers, mix: Tensor) -> Tensor:
        """The moments that the training data would have with this mix of classes."""
        if not self.moments.numel():
            return layers.running
        return torch.add(self.moments, torch.tensordot(self._known(mix), self.offsets, 1))

    def unexplained(self, mix: Tensor) -> float:
        """The share of a mix that `target` does not account for."""
        return 1 - float(self._known(mix).sum()) if self.moments.numel() else 1.0

    def _known(self, mix: Tensor) -> Tensor:
        return mix[self.classes] * self.reliability


def _checksums(network: Network) -> Tensor:
    """They are compared loosely enough for a model that was cast to half precision."""
    tensors = (*network.model.parameters(), *network.state.statistics().values())
    return network.state.vector([t.detach().norm() for t in tensors if t.is_floating_point()])
