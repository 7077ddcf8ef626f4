"""The arguments of one call to the model, as a batch of samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tipi.common.trees import map_tensors, nodes, replaced, tensors_in
from tipi.core import rows
from tipi.core.failures import run_model
from tipi.core.rows import Arguments, Layout, Rows
from tipi.tasks.outputs import OutputParser, Prediction


@dataclass(frozen=True)
class Signature:
    """What a model does with one kind of call. `core.probe` finds it out."""

    layout: Layout
    parser: OutputParser
    no_gradient: str = ""
    """Why no gradient can be taken, if none can."""

    def prediction(self, output: Any) -> Prediction:
        return Prediction(output, self.layout.batched(output), self.parser)


@dataclass(frozen=True)
class ModelInputs:
    arguments: Arguments
    signature: Signature

    @property
    def layout(self) -> Layout:
        return self.signature.layout

    @cached_property
    def rows(self) -> list[Rows]:
        """The parts that have a row for each sample, the main input first."""
        parts = dict(nodes(self.arguments))
        return [parts[path] for path in self.layout.inputs]

    @cached_property
    def x(self) -> Tensor:
        """The input that methods may perturb. Of a list of samples, it is their common middle."""
        if isinstance(samples := self.rows[0], Tensor):
            return samples
        for axis in range(samples[0].ndim):
            size = min(sample.shape[axis] for sample in samples)
            samples = [s.narrow(axis, (s.shape[axis] - size) // 2, size) for s in samples]
        return torch.stack(samples)

    def __len__(self) -> int:
        return len(self.rows[0])

    @property
    def is_only_x(self) -> bool:
        """Whether `x` is all that the call says about its samples."""
        return len(self.rows) == 1 and len(tensors_in(self.arguments)) == 1

    def finite_rows(self) -> Tensor:
        """Other parts than the main input may be infinite, as an attention mask is."""
        if not isinstance(self.rows[0], Tensor):
            return torch.stack([sample.isfinite().all() for sample in self.rows[0]])
        values = self.x.unsqueeze(-1).flatten(1)
        # A sum is several times as quick, and is finite unless a value is not or it overflows.
        finite = values.sum(1).isfinite()
        return finite if finite.all() else values.isfinite().all(1)

    def with_rows(self, main: Rows, *others: Rows) -> Self:
        """The same call, with another main input, and perhaps others of the parts with rows."""
        if isinstance(main, Tensor) and not isinstance(self.rows[0], Tensor):
            main = type(self.rows[0])(main.unbind())
        parts = dict(zip(self.layout.inputs, (main, *others), strict=False))
        return replace(self, arguments=replaced(self.arguments, parts))

    def select(self, chosen: Tensor | slice) -> Self:
        return self.with_rows(*(rows.select(part, chosen) for part in self.rows))

    def finite(self, samples: Sequence[int] | None = None) -> Self:
        """These samples, or all, with NaN as zero. An empty batch gives two blank samples."""
        if not len(self):  # which many models cannot be called on
            blank = [p.new_zeros(2, *p.shape[1:]) if torch.is_tensor(p) else p for p in self.rows]
            return self.with_rows(*blank).finite(samples)
        some = self.select(torch.tensor(samples) % len(self)) if samples else self
        return some.with_rows(map_tensors(lambda t: t.nan_to_num(0, 0, 0), some.rows[0]))

    def apply(self, model: Callable[..., Any]) -> Any:
        # A model may work on its input in place, and methods pass the same input several times.
        args, kwargs = map_tensors(torch.clone, self.arguments)
        return run_model(model, *args, **kwargs)
