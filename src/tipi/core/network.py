"""The adapter's own copy of the model, which makes each pass with chosen statistics."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tipi.common.precision import at_least_float32
from tipi.core.cloning import clone
from tipi.core.copying import adaptable_copy, cast_like, example
from tipi.core.inputs import ModelInputs
from tipi.core.layers import find_head
from tipi.core.model_state import ModelState
from tipi.core.normalization import Normalization
from tipi.core.rows import Arguments
from tipi.core.statistics import RUNNING, NormHook, Statistics
from tipi.tasks.outputs import Prediction


class Network(nn.Module):
    def __init__(
        self, model: nn.Module, parameters: str | Sequence[str], normalization: Normalization | None
    ) -> None:
        super().__init__()
        self.model, self.original = adaptable_copy(model)
        self.state = ModelState(self.model, parameters)
        self.normalization = normalization or Normalization.carried_by(self.model)
        self.dtype = self._original_dtype = example(model).dtype
        """The type of the outputs. The weights may be wider."""
        self._head = (find_head(self.model),)  # in a tuple, or it would be a second child
        self._hook = NormHook()
        self._handles = [
            layer.register_forward_pre_hook(self._hook, with_kwargs=True)
            for layer in self.state.statistics_layers
        ]

    @property
    def head(self) -> Any:
        return self._head[0]

    @property
    def is_transformer(self) -> bool:
        """A guess from the norm layers, for methods whose authors set rates by architecture."""
        has_layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in self.model.modules())
        return has_layer_norm and not self.state.has_statistics

    def forward(self, inputs: ModelInputs, statistics: Statistics) -> Prediction:
        if statistics is not RUNNING or torch.is_grad_enabled():
            self.state.will_change()
        # Casts of the weights last as long as the caller's own autocast, and miss every update.
        torch.clear_autocast_cache()
        self._hook.statistics = statistics
        try:
            return inputs.signature.prediction(inputs.apply(self.model))
        finally:
            # A checkpointed model repeats this pass during the backward one. It must count once.
            self._hook.statistics = Statistics(statistics.share)

    def admit(self, arguments: Arguments) -> Arguments:
        """Copies of a call's tensors, on the weights' device and in their type."""
        return cast_like(example(self.model), arguments)

    def fork(self) -> Self:
        """A copy over the same frozen weights."""
        twin = clone(self, self.state.sharing_frozen())
        twin._hook.statistics = RUNNING
        return twin

    def plain(self, finish: Callable[[nn.Module], None]) -> nn.Module:
        """A copy of the model as the user gave it, but with today's values and `finish`'s edits."""
        model, handles = clone((self.model, self._handles), {})
        for handle in handles:
            handle.remove()
        with torch.no_grad():
            finish(model)
        self.original.reinstate(model, None if self.dtype == self._original_dtype else self.dtype)
        return model

    def train(self, mode: bool = True) -> Self:
        """Do nothing: dropout stays off, and each pass chooses its own statistics."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.zeros(0, dtype=self.dtype)).dtype
        super()._apply(at_least_float32(fn), recurse)  # type: ignore[no-untyped-call]
        return self
