"""The model as methods see it: a vector of learning weights, and passes with chosen statistics."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.network.call import Call
from tipi.network.copying import adaptable_copy, loose_copies
from tipi.network.layers import choose_parameters, find_head, has_statistics, lacks_statistics
from tipi.network.normalization import Normalization, PerChannel
from tipi.network.outputs import Prediction, Reader, Task
from tipi.network.precision import at_least_float32
from tipi.network.statistics import RUNNING, Statistics, Steering
from tipi.network.trees import map_tensors

Owners = dict[str, tuple[nn.Module, str]]

_STEERED = ("running_mean", "running_var", "num_batches_tracked")


class Network(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        *,
        parameters: str | Sequence[str],
        task: Task,
        normalization: tuple[PerChannel, PerChannel] | None,
        output: Callable[[Any], Tensor] | None,
    ) -> None:
        super().__init__()
        if not (output is None or callable(output)):
            raise TipiError(f"output is {output!r}; give a function, such as lambda out: out[0]")
        self.model, self._original = adaptable_copy(model)
        self.dtype = self._original_dtype = _example(model).dtype
        """The type of the outputs. The weights may be wider."""
        head: Any = find_head(self.model)
        self._head = (head,)  # in a tuple, or it would be registered as a second child
        width = head and getattr(head, "out_features", getattr(head, "out_channels", None))
        self.reader = Reader(task, width, isinstance(head, nn.Linear), output)
        self.normalization = (
            Normalization.carried_by(self.model)
            if normalization is None
            else Normalization.of(normalization)
        )

        self.mixes_rows = any(map(lacks_statistics, self.model.modules()))
        """Whether a sample's answer depends on the rest of its batch, even under `RUNNING`."""
        self._steering = Steering()
        self._hooks, moving = [], []
        for path, layer in self.model.named_modules():
            if has_statistics(layer):
                self._hooks += [layer.register_forward_pre_hook(self._steering, with_kwargs=True)]
                moving += [f"{path}.running_{moment}".lstrip(".") for moment in ("mean", "var")]

        # The state is declared here: the learning parameters, and all of the buffers.
        # They are kept by owner, since `.to()` may replace the tensors themselves.
        self._learning = self._owners(choose_parameters(self.model, parameters))
        self._statistics = self._owners(moving)
        self._kept = self._owners([name for name, _ in self.model.named_buffers()])
        # Any pass may change these. The rest change only when this class lets them.
        self._volatile = {
            name: (layer, key)
            for name, (layer, key) in self._kept.items()
            if not (has_statistics(layer) and key in _STEERED)
        }
        self._journals: list[dict[str, Tensor]] = []

    def _owners(self, names: list[str]) -> Owners:
        parts = {name: name.rpartition(".") for name in names}
        return {name: (self.model.get_submodule(p[0]), p[2]) for name, p in parts.items()}

    def forward(self, call: Call, statistics: Statistics) -> Prediction:
        if statistics is not RUNNING or torch.is_grad_enabled():
            self._touch()
        if self.reader.sigmoid is not None:
            return self._pass(call, statistics)
        # Only a graph shows a final sigmoid, so the first pass keeps one from the head onward.
        head = self.head.parameters() if self.head and not torch.is_grad_enabled() else ()
        frozen = [p for p in head if p.is_floating_point() and not p.requires_grad]
        try:
            with torch.enable_grad():
                for parameter in frozen:
                    parameter.requires_grad_()
                prediction = self._pass(call, statistics)
                self.reader = replace(self.reader, sigmoid=prediction.shows_sigmoid())
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        return Prediction(prediction.output, self.reader)

    def _pass(self, call: Call, statistics: Statistics) -> Prediction:
        self._steering.statistics = statistics
        output = call.apply(self.model)
        # A checkpointed model repeats this pass during the backward one. It must count only once.
        self._steering.statistics = Statistics(statistics.share)
        if len(call) == 1:  # the model may have squeezed the batch away
            if isinstance(output, Tensor):
                output = output if output.shape[:1] == (1,) else output[None]
            elif (width := self.reader.width) != 1:
                output = map_tensors(lambda t: t[None] if t.shape == (width,) else t, output)
        return Prediction(output, self.reader)

    def admit(self, call: Call) -> Call:
        """Copy a call's tensors to the weights' device and type, out of the caller's reach."""
        like = self.example
        return call.map(
            lambda t: t.detach().to(
                like.device, like.dtype if t.is_floating_point() else None, copy=True
            )
        )

    @property
    def head(self) -> Any:
        return self._head[0]

    @property
    def example(self) -> Tensor:
        """A tensor with the weights' device and type."""
        return _example(self.model)

    @property
    def has_statistics(self) -> bool:
        return bool(self._statistics)

    @property
    def learning(self) -> list[Tensor]:
        return [getattr(*owner) for owner in self._learning.values()]

    @property
    def learning_names(self) -> list[str]:
        return list(self._learning)

    def weights(self) -> Tensor:
        """The learning parameters, copied into one vector."""
        return self.vector(self.learning).detach()

    def vector(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = [tensor.reshape(-1) for tensor in tensors]
        return torch.cat(flat) if flat else self.example.new_zeros(0)

    @torch.no_grad()
    def assign(self, weights: Tensor) -> None:
        self._touch()
        learning = self.learning
        parts = weights.split([p.numel() for p in learning])
        for parameter, part in zip(learning, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))

    def snapshot(self) -> dict[str, Tensor]:
        """Copies of the tensors that a call may change, by their names in the model."""
        return {name: t.clone() for name, t in _fetch(self._learning | self._kept).items()}

    def statistics(self) -> dict[str, Tensor]:
        return _fetch(self._statistics)

    @property
    def statistics_layers(self) -> list[Any]:
        return [layer for layer, name in self._statistics.values() if name == "running_mean"]

    def moments(self) -> Tensor:
        """All of the running means, and all of the variances, copied into two rows."""
        running = list(self.statistics().values())
        return torch.stack([self.vector(running[::2]), self.vector(running[1::2])])

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Put back a snapshot, or a journal."""
        if len(state) > len(self._volatile):
            self._touch()
        owners = self._learning | self._kept
        for name, tensor in _fetch({name: owners[name] for name in owners.keys() & state}).items():
            if tensor.shape == state[name].shape:
                tensor.copy_(state[name])
            else:  # the model has resized a buffer of its own
                setattr(*self._kept[name], state[name].clone())

    @contextmanager
    def journal(self) -> Iterator[dict[str, Tensor]]:
        """A snapshot that copies only what may have changed, so a plain pass costs next to none."""
        self._journals.append({name: t.clone() for name, t in _fetch(self._volatile).items()})
        try:
            yield self._journals[-1]
        finally:
            self._journals.pop()

    @property
    def touched(self) -> bool:
        """Whether the weights or the statistics may have changed within the latest journal."""
        return len(self._journals[-1]) > len(self._volatile)

    def _touch(self) -> None:
        if waiting := [saved for saved in self._journals if len(saved) == len(self._volatile)]:
            now = self.snapshot()
            for saved in waiting:
                saved.update(now | saved)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """For passes that take no gradient and leave no trace."""
        with self.journal() as before, torch.no_grad():
            try:
                yield
            finally:
                self.restore(before)

    def frozen(self) -> list[nn.Parameter]:
        state = self._learning | self._kept
        return [p for name, p in self.model.named_parameters() if name not in state]

    def keep(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Make state of the frozen parameters among `names`, and return their present values."""
        frozen = dict(self.model.named_parameters()).keys() - (self._learning | self._kept).keys()
        owners = self._owners([name for name in names if name in frozen])
        values = _fetch(owners)
        for name, owner in owners.items():
            getattr(*owner).data = values[name].clone()  # forks share the old storage
        self._kept |= owners
        return values

    def source(self, origin: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The unadapted model's checkpoint, given the snapshot that was taken first."""
        tensors = dict(self.model.named_parameters()) | dict(origin)
        return {name: tensors[name] for name in self.model.state_dict() if name in tensors}

    def plain(self, finish: Callable[[nn.Module], None]) -> nn.Module:
        """A copy of the model as the user gave it, but with today's values and `finish`'s edits."""
        model, hooks = copy.deepcopy((self.model, self._hooks), loose_copies(self.model))
        for hook in hooks:
            hook.remove()
        with torch.no_grad():
            finish(model)
        self._original.reinstate(model, None if self.dtype == self._original_dtype else self.dtype)
        return model

    def train(self, mode: bool = True) -> Self:
        """Do nothing: dropout stays off, and each pass chooses its own statistics."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.zeros(0, dtype=self.dtype)).dtype
        super()._apply(at_least_float32(fn), recurse)  # type: ignore[no-untyped-call]
        return self


def _fetch(owners: Owners) -> dict[str, Tensor]:
    return {name: getattr(*owner).detach() for name, owner in owners.items()}


def _example(model: nn.Module) -> Tensor:
    """A tensor with the model's device and type."""
    for tensors in (model.parameters(), model.buffers()):
        for tensor in tensors:
            if tensor.is_floating_point():
                return tensor
    return torch.zeros(0)
