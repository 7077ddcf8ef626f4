"""What a method may see and do during one call."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tipi.core.failures import run_model
from tipi.core.inputs import ModelInputs
from tipi.core.network import Network
from tipi.core.optimizers import OptimizerState
from tipi.core.statistics import Statistics
from tipi.tasks import Task
from tipi.tasks.outputs import Prediction

Memory = dict[str, Any]
"""The state of a method that declares no type for it: tensors by name."""

# A lone sample moves the running statistics this much as a batch would: a horizon of 40 samples.
_LONE_MOMENTUM = 0.25


@dataclass(kw_only=True)
class Step[State = Any]:
    """The adapter keeps `state`, `optimizer` and the model's tensors, unless the step fails."""

    network: Network
    inputs: ModelInputs
    state: State
    optimizer: OptimizerState
    origin: Mapping[str, Tensor]
    """The unadapted model's tensors."""
    seed: int
    moves_statistics: bool
    bfloat16: bool
    """Whether passes that take a gradient run in bfloat16."""
    updates: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def x(self) -> Tensor:
        return self.inputs.x

    @property
    def task(self) -> Task:
        return self.inputs.signature.parser.task

    @property
    def memory(self) -> State:
        """The state, for a method that keeps a dictionary. Replace its tensors; never edit them."""
        return self.state

    @property
    def differentiable(self) -> bool:
        return not self.inputs.signature.no_gradient

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.x.device).manual_seed(self.seed)

    def update(self: Step[Any], **fields: Any) -> None:
        """Replace some fields of a typed state."""
        self.state = replace(self.state, **fields)

    def rows(self, rows: Tensor | slice) -> Self:
        """This step, for some of its samples. It shares the memory and the skipped counts."""
        return replace(self, inputs=self.inputs.select(rows))

    def run(
        self, statistics: Statistics, x: Tensor | None = None, *, rows: Tensor | None = None
    ) -> Prediction:
        """Pass the batch through the model, or `x` in place of the given rows of it."""
        inputs = self.inputs if rows is None else self.inputs.select(rows)
        if len(self.inputs) == 1 and statistics.share == 1:
            # A sample's own statistics would erase what sets it apart from the others.
            statistics = Statistics(share=0.0, momentum=statistics.momentum * _LONE_MOMENTUM)
        if statistics.momentum and not self.moves_statistics:
            statistics = replace(statistics, momentum=0.0)
        if x is not None:  # a model that calls `.view` relies on the layout that it is given
            inputs = inputs.with_rows(x.contiguous() if self.x.is_contiguous() else x)
        graph = torch.is_grad_enabled() and self.differentiable
        for parameter in self.network.state.learning if graph else ():
            parameter.requires_grad_()
        reduced = (
            torch.autocast(self.x.device.type, torch.bfloat16)
            if graph and self.bfloat16
            else nullcontext()
        )
        with torch.set_grad_enabled(graph), reduced:
            return self.network.forward(inputs, statistics)

    def run_source(self, statistics: Statistics) -> Prediction:
        """Pass the batch through the unadapted model, and leave no trace."""
        with self.network.state.untouched():
            self.network.state.restore(self.origin)
            return self.run(statistics)

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient with respect to the learning parameters, as one vector."""
        return self.gradients(loss)[0]

    def gradients(self, loss: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """That vector, then the gradient with respect to each of `inputs`, from one pass."""
        wanted = [*inputs, *self.network.state.learning]
        if loss.requires_grad:
            found = list(run_model(torch.autograd.grad, loss, wanted, materialize_grads=True))
        else:
            found = [torch.zeros_like(tensor) for tensor in wanted]
        return self.network.state.vector(found[len(inputs) :]), *found[: len(inputs)]

    def keep(self, kept: Tensor, passed: Tensor, otherwise: str) -> Tensor:
        """Narrow the mask `kept` to the samples that `passed`, and count the others."""
        self.skipped[otherwise] += int((kept & ~passed).sum())
        return kept & passed

    @property
    def everything(self) -> Tensor:
        return torch.ones(len(self.x), dtype=torch.bool, device=self.x.device)
