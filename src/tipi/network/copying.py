"""A private copy of the user's model, repaired so that it can adapt."""

import copy
import inspect
from collections.abc import Iterator
from types import FunctionType

import torch
from torch import Tensor, nn

from tipi.errors import TipiError
from tipi.network.layers import has_statistics

HALVES = (torch.float16, torch.bfloat16)


def adaptable_copy(model: nn.Module) -> nn.Module:
    """Copy `model`: unwrapped, frozen, in evaluation mode, and in at least float32.

    Half precision would round away both a 2/255 perturbation and a small step.
    """
    if not isinstance(model, nn.Module):
        raise TipiError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TipiError("a TorchScript model hides its layers; adapt the original nn.Module")

    copies: dict[int, Tensor] = {}
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(_widened(parameter), requires_grad=False)
    for tensor in (*model.buffers(), *loose_tensors(model)):
        copies[id(tensor)] = _widened(tensor)

    model = _unwrapped(copy.deepcopy(model, copies))
    for layer in filter(has_statistics, model.modules()):
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if name in ("weight", "bias"):  # a frozen BatchNorm keeps these as buffers
                setattr(layer, name, nn.Parameter(buffer, requires_grad=False))
    model.eval()
    return model


def loose_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Plain attributes, such as weight_norm's. deepcopy refuses those with a gradient history."""
    values = (value for layer in model.modules() for value in vars(layer).values())
    return (value for value in values if isinstance(value, Tensor))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32 if tensor.dtype in HALVES else None, copy=True)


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
