"""What a method may see and do during one call."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.network.call import Call
from tipi.network.network import Network
from tipi.network.outputs import Prediction
from tipi.network.statistics import Statistics

Memory = dict[str, Tensor]
"""What a method carries between calls. Replace entries, never edit them: rollback relies on it."""

HELD = "held"
"""An entry whose name starts so holds input data. It may be absent after a state is loaded."""

# A lone sample moves the running statistics this much as a batch would: a horizon of 40 samples.
_LONE_MOMENTUM = 0.25


@dataclass
class Step:
    network: Network
    call: Call
    memory: Memory
    seed: int
    moves_statistics: bool
    origin: Mapping[str, Tensor]
    """The unadapted model's state, for `network.restore`."""
    bfloat16: bool = False
    """Whether passes that take a gradient run in bfloat16."""
    updates: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def x(self) -> Tensor:
        return self.call.x

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.x.device).manual_seed(self.seed)

    def rows(self, rows: Tensor | slice) -> Self:
        """This step, for some of its samples. The memory and the skipped counts are shared."""
        return replace(self, call=self.call.map_rows(lambda t: t[rows]))

    def run(
        self, statistics: Statistics, x: Tensor | None = None, *, rows: Tensor | None = None
    ) -> Prediction:
        """Pass the batch through the model, or `x` in place of the given rows of it."""
        call = self.call if rows is None else self.rows(rows).call
        if len(self.call) == 1 and statistics.share == 1:
            # A sample's own statistics would erase what sets it apart from the others.
            statistics = Statistics(share=0.0, momentum=statistics.momentum * _LONE_MOMENTUM)
        if statistics.momentum and not self.moves_statistics:
            statistics = replace(statistics, momentum=0.0)
        learning = self.network.learning if torch.is_grad_enabled() else []
        for parameter in learning:
            parameter.requires_grad_()
        if x is not None:  # a model that calls `.view` relies on the layout that it is given
            call = replace(call, x=x.contiguous() if self.x.is_contiguous() else x)
        reduced = self.bfloat16 and torch.is_grad_enabled()
        with torch.autocast(self.x.device.type, torch.bfloat16) if reduced else nullcontext():
            prediction = self.network.forward(call, statistics)
        if learning and not prediction.scores.requires_grad:
            raise TipiError(
                "no gradient reaches the parameters that learn; remove no_grad, detach or "
                "reentrant checkpointing from the model, or name later layers with parameters="
            )
        return prediction

    def run_source(self, statistics: Statistics) -> Prediction:
        """Pass the batch through the unadapted model, and leave no trace."""
        with self.network.untouched():
            self.network.restore(self.origin)
            return self.run(statistics)

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient with respect to the learning parameters, as one vector."""
        return self.gradients(loss)[0]

    def gradients(self, loss: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """That vector, then the gradient with respect to each of `inputs`, from one pass."""
        wanted = [*inputs, *self.network.learning]
        if loss.requires_grad:
            found = list(torch.autograd.grad(loss, wanted, materialize_grads=True))
        else:
            found = [torch.zeros_like(tensor) for tensor in wanted]
        return self.network.vector(found[len(inputs) :]), *found[: len(inputs)]

    def keep(self, kept: Tensor, passed: Tensor, otherwise: str) -> Tensor:
        """Narrow the mask `kept` to the samples that `passed`, and count the others."""
        self.skipped[otherwise] += int((kept & ~passed).sum())
        return kept & passed

    @property
    def everything(self) -> Tensor:
        return torch.ones(len(self.x), dtype=torch.bool, device=self.x.device)
