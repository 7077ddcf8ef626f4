"""The tensors of a model that a stream may change: the parameters that learn, and all buffers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tipi.core.cloning import Memo
from tipi.core.copying import example
from tipi.core.layers import choose_parameters, has_statistics

type Owners = dict[str, tuple[nn.Module, str]]
"""Each tensor's layer and attribute, since `.to()` may replace the tensor itself."""

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class Savepoint:
    """Earlier values. Most are copied only before they change, so a plain pass costs little."""

    tensors: dict[str, Tensor]
    complete: bool = False


class ModelState:
    def __init__(self, model: nn.Module, parameters: str | Sequence[str]) -> None:
        self._model = model
        self._learning = self._owners(choose_parameters(model, parameters))
        self._kept = self._owners(name for name, _ in model.named_buffers())
        paths = [path for path, layer in model.named_modules() if has_statistics(layer)]
        names = (f"{path}.{name}".lstrip(".") for path in paths for name in _STATISTICS[:2])
        self._statistics = self._owners(names)
        self._volatile = {
            name: (layer, key)
            for name, (layer, key) in self._kept.items()
            if not (has_statistics(layer) and key in _STATISTICS)
        }
        """The buffers that any pass may change. The rest change only after `will_change`."""
        self._savepoints: list[Savepoint] = []

    def _owners(self, names: Iterable[str]) -> Owners:
        parts = {name: name.rpartition(".") for name in names}
        return {name: (self._model.get_submodule(p[0]), p[2]) for name, p in parts.items()}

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
        return torch.cat(flat) if flat else example(self._model).new_zeros(0)

    @torch.no_grad()
    def assign(self, weights: Tensor) -> None:
        self.will_change()
        learning = self.learning
        parts = weights.split([p.numel() for p in learning])
        for parameter, part in zip(learning, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))

    @property
    def has_statistics(self) -> bool:
        return bool(self._statistics)

    @property
    def statistics_layers(self) -> list[Any]:
        return [layer for layer, name in self._statistics.values() if name == "running_mean"]

    def statistics(self) -> dict[str, Tensor]:
        return _fetch(self._statistics)

    def moments(self) -> Tensor:
        """All of the running means, and all of the variances, copied into two rows."""
        running = list(self.statistics().values())
        return torch.stack([self.vector(running[::2]), self.vector(running[1::2])])

    def assign_moments(self, moments: Tensor) -> None:
        self.will_change()
        running = list(self.statistics().values())
        for tensors, row in zip((running[::2], running[1::2]), moments, strict=True):
            for tensor, part in zip(tensors, row.split([len(t) for t in tensors]), strict=True):
                tensor.copy_(part)

    def snapshot(self) -> dict[str, Tensor]:
        """Copies of all the tensors, by their names in the model."""
        return {name: t.clone() for name, t in _fetch(self._learning | self._kept).items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        if snapshot.keys() - self._volatile.keys():
            self.will_change()
        owners = self._learning | self._kept
        for name, tensor in _fetch({n: owners[n] for n in owners.keys() & snapshot}).items():
            if tensor.shape == snapshot[name].shape:
                tensor.copy_(snapshot[name])
            else:  # the model has resized a buffer of its own
                setattr(*self._kept[name], snapshot[name].clone())

    def differs_from(self, snapshot: Mapping[str, Tensor]) -> bool:
        now = _fetch(self._learning | self._statistics)
        return any(name in snapshot and not t.equal(snapshot[name]) for name, t in now.items())

    @contextmanager
    def savepoint(self) -> Iterator[Savepoint]:
        self._savepoints.append(
            Savepoint({n: t.clone() for n, t in _fetch(self._volatile).items()})
        )
        try:
            yield self._savepoints[-1]
        finally:
            self._savepoints.pop()

    def will_change(self) -> None:
        if waiting := [savepoint for savepoint in self._savepoints if not savepoint.complete]:
            now = self.snapshot()
            for savepoint in waiting:
                savepoint.tensors, savepoint.complete = now | savepoint.tensors, True

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """For passes that take no gradient and leave no trace."""
        with self.savepoint() as before, torch.no_grad():
            try:
                yield
            finally:
                self.restore(before.tensors)

    def frozen(self) -> dict[str, nn.Parameter]:
        state = self._learning | self._kept
        return {name: p for name, p in self._model.named_parameters() if name not in state}

    def sharing_frozen(self) -> Memo:
        """What makes a copy share the frozen weights' storage. `.to()` still moves only one."""
        return {id(p): nn.Parameter(p.detach(), False) for p in self.frozen().values()}

    def unshare_frozen(self) -> None:
        for parameter in self.frozen().values():
            parameter.data = parameter.detach().clone()

    def include(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Make state of the frozen parameters among `names`, and return their present values."""
        owners = self._owners(self.frozen().keys() & names)
        values = _fetch(owners)
        for name, owner in owners.items():
            getattr(*owner).data = values[name].clone()  # forks share the old storage
        self._kept |= owners
        return values


def _fetch(owners: Owners) -> dict[str, Tensor]:
    return {name: getattr(*owner).detach() for name, owner in owners.items()}
