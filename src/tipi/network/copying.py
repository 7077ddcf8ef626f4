"""A private copy of the user's model, repaired so that it can adapt."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.network.layers import has_statistics
from tipi.network.precision import widened


@dataclass(frozen=True)
class Original:
    """What adapting changes about a model apart from its values, by path and attribute."""

    tensors: dict[tuple[str, str], tuple[torch.dtype, bool | None]]
    """Each one's type, and whether it takes a gradient, or None if it is no parameter."""
    flags: dict[tuple[str, str], Any]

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
    if not isinstance(model, nn.Module):
        raise TipiError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TipiError("a TorchScript model hides its layers; adapt the original nn.Module")

    copies: dict[int, Tensor] = {}
    traits: dict[int, tuple[torch.dtype, bool | None]] = {}
    for tensor in (*model.parameters(), *model.buffers(), *loose_tensors(model)):
        if id(tensor) not in copies:
            learnable, twin = isinstance(tensor, nn.Parameter), widened(tensor.detach()).clone()
            copies[id(tensor)] = twin = nn.Parameter(twin, False) if learnable else twin
            traits[id(twin)] = tensor.dtype, tensor.requires_grad if learnable else None

    model = _unwrapped(copy.deepcopy(model, copies))
    original = Original({}, {})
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


def loose_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Plain attributes, such as weight_norm's. deepcopy refuses those with a gradient history."""
    values = (value for layer in model.modules() for value in vars(layer).values())
    return (value for value in values if isinstance(value, Tensor))


def loose_copies(model: nn.Module) -> dict[int, Any]:
    """A memo with which deepcopy can copy `model`."""
    return {id(tensor): tensor.detach().clone() for tensor in loose_tensors(model)}


def _unwrapped(model: nn.Module) -> nn.Module:
    """Drop DataParallel and torch.compile, which would run replicas or traces of the layers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    children = dict(model.named_children())
    if "_orig_mod" in children:
        return _unwrapped(children["_orig_mod"])
    if isinstance(patch := vars(model).get("forward"), FunctionType):
        # deepcopy shares functions, so this one would run the caller's own layers.
        inner = getattr(inspect.unwrap(patch, stop=inspect.ismethod), "__func__", None)
        if inner is not type(model).forward or not hasattr(patch, "_torchdynamo_orig_callable"):
            raise TipiError(
                f"{type(model).__name__}.forward was replaced by a function, which cannot be "
                "copied; define it in a subclass, or bind it with types.MethodType"
            )
        del model.forward
    for name, child in children.items():
        setattr(model, name, _unwrapped(child))
    return model
