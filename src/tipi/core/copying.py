"""A private copy of the user's model, repaired so that it can adapt."""

import inspect
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.precision import widened
from tipi.common.trees import map_tensors
from tipi.core.cloning import Memo, clone, shared_functions
from tipi.core.layers import has_statistics


@dataclass(frozen=True)
class Original:
    """What adapting changes about a model apart from its values, by path and attribute."""

    tensors: dict[tuple[str, str], tuple[torch.dtype, bool | None]]
    """Each one's type, and whether it takes a gradient, or None if it is no parameter."""
    flags: dict[tuple[str, str], Any]
    has_functions: bool
    """Whether the model holds hooks or other functions, which may reach it from a copy."""

    def reinstate(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        """Undo the repairs in `model`. A `dtype` takes the place of the original ones."""
        for (path, name), value in self.flags.items():
            setattr(model.get_submodule(path), name, value)
        for (path, name), (own_dtype, requires_grad) in self.tensors.items():
            layer = model.get_submodule(path)
            if not isinstance(tensor := getattr(layer, name, None), Tensor):
                continue  # a cache that the model has since cleared
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype or own_dtype)
            if requires_grad is not None:
                tensor.requires_grad_(requires_grad)
            elif isinstance(tensor, nn.Parameter):
                delattr(layer, name)
                layer.register_buffer(name, tensor.detach())
        model.eval()


def adaptable_copy(model: nn.Module) -> tuple[nn.Module, Original]:
    """Copy `model`: unwrapped, frozen, in evaluation mode, and in at least float32.

    Half precision would round away both a 2/255 perturbation and a small step.
    """
    _check_kind(model)
    memo: Memo = {}
    traits: dict[int, tuple[torch.dtype, bool | None]] = {}
    loose = [v for layer in model.modules() for v in vars(layer).values() if isinstance(v, Tensor)]
    for tensor in (*model.parameters(), *model.buffers(), *loose):
        if id(tensor) not in memo:
            learnable, twin = isinstance(tensor, nn.Parameter), widened(tensor.detach()).clone()
            memo[id(tensor)] = twin = nn.Parameter(twin, False) if learnable else twin
            traits[id(twin)] = tensor.dtype, tensor.requires_grad if learnable else None

    twin_model = clone(innermost(model), memo)
    if shared := set(twin_model.modules()) & set(model.modules()):
        kind = type(shared.pop()).__name__
        raise TipiError(f"a copy of the model shares its {kind}; remove that class's __deepcopy__")
    model = unwrapped(twin_model)
    original = Original({}, {}, any(shared_functions(memo)))
    for path, layer in model.named_modules():
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
            if id(value) in traits:
                original.tensors[path, name] = traits[id(value)]
            elif name in ("momentum", "track_running_stats") and has_statistics(layer):
                original.flags[path, name] = value
    for layer in filter(has_statistics, model.modules()):
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if name in ("weight", "bias"):  # a frozen BatchNorm keeps these as buffers
                setattr(layer, name, nn.Parameter(buffer, requires_grad=False))
    model.eval()
    return model, original


def example(model: nn.Module) -> Tensor:
    """A tensor with the model's device and type."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))


def cast_like[T](like: Tensor, tree: T) -> T:
    def cast(tensor: Tensor) -> Tensor:
        dtype = like.dtype if tensor.is_floating_point() else None
        return tensor.detach().to(like.device, dtype, copy=True)

    return map_tensors(cast, tree)  # type: ignore[no-any-return]


def innermost(model: nn.Module) -> nn.Module:
    """What DataParallel or torch.compile wraps. They would run replicas or traces of its layers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return innermost(model.module)
    return model if (compiled := model._modules.get("_orig_mod")) is None else innermost(compiled)


def unwrapped(model: nn.Module) -> nn.Module:
    """Remove those wrappers from every part of a copy."""
    model = innermost(model)
    if hasattr(vars(model).get("forward"), "_torchdynamo_orig_callable"):
        inner = getattr(inspect.unwrap(model.forward, stop=inspect.ismethod), "__func__", None)
        if inner is type(model).forward:
            del model.forward
    for name, child in list(model.named_children()):
        setattr(model, name, unwrapped(child))
    return model


def _check_kind(model: object) -> None:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        inner = isinstance(getattr(model, "model", None), nn.Module)  # as a pipeline has
        remedy = "; adapt the one inside it: pipe.model = tipi.adapt(pipe.model)" * inner
        raise TipiError(f"the model must be a torch.nn.Module, not {type(model).__name__}{remedy}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TipiError("a TorchScript model hides its layers; adapt the original nn.Module")
    if any("range_constraints" in vars(layer) for layer in model.modules()):
        raise TipiError(
            "a torch.export program has no layers left to adapt; adapt the nn.Module that it was "
            "exported from, and export adapter.export() afterwards"
        )
