"""Checkpoints: read without running code, and loaded only if they fit."""

import hashlib
import pickle
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from tipi.common.errors import TipiError

type StateDict = dict[str, torch.Tensor]

# What DataParallel, Lightning and torch.compile put before every key.
WRAPPER = re.compile(r"(module|model|_orig_mod)\.")
# Where training scripts keep the weights. As in timm, a moving average wins over the last step's.
ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: StateDict
    timm_args: Mapping[str, Any]
    """The options of timm's training script, if that wrote the file."""

    @property
    def unwrapped(self) -> StateDict:
        """The tensors, with every wrapper's prefix taken off their names."""
        return _unwrapped(self.tensors)[-1]

    def shape(self, key: str) -> torch.Size | None:
        return next((state[key].shape for state in _unwrapped(self.tensors) if key in state), None)

    def count_classes(self, head: str) -> int | None:
        """The number of outputs of the layer named `head`, if the file has one."""
        return shape[0] if (shape := self.shape(f"{head}.weight")) else None


def read_weights(path: Path) -> Checkpoint:
    """Read a safetensors file or a torch checkpoint, whatever its suffix."""
    state = whole = _read(path)
    for entry in ENTRIES:
        if isinstance(state, Mapping) and isinstance(state.get(entry), Mapping):
            state = state[entry]
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise TipiError(f"{path} holds no named tensors; save model.state_dict()")
    # torch's AveragedModel keeps a counter beside the weights.
    tensors = {str(key): value for key, value in state.items() if key != "n_averaged"}
    # Other scripts save "args" too, and mean other things by the same names.
    by_timm = {"arch", "version"} <= whole.keys() and isinstance(whole.get("args"), Namespace)
    return Checkpoint(path, tensors, vars(whole["args"]) if by_timm else {})


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start[8:] == b"{":  # a length of eight bytes, then JSON
                return safetensors.torch.load_file(path)
            with torch.serialization.safe_globals([Namespace]):  # which only holds attributes
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damaged files raise nearly any kind
            raise TipiError(f"{path} {_why_unreadable(start, str(error))}") from error


def _why_unreadable(start: bytes, error: str) -> str:
    # torch blames `weights_only` for a web page too, so the first bytes must tell them apart.
    if "weights_only" in error and start.startswith(b"PK"):
        found = re.search(r"GLOBAL (\S+)", error)
        return (
            f"holds {found[1] if found else 'more than plain tensors'}, and loading that could "
            "run code; save model.state_dict() alone, with torch.save's defaults"
        )
    if "weights_only" in error and start.startswith(pickle.PROTO):
        return (
            "is a bare pickle, as torch wrote before 1.6, and loading it could run code; if you "
            "trust it, read it with torch.load(weights_only=False) and save its state dict again"
        )
    return (
        "is not a whole safetensors file or torch checkpoint "
        "(a web page, or a cut-off download?); download it again"
    )


def load_weights(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Load every weight of `module`, or raise an error that names the keys."""
    wanted = module.state_dict().keys()
    states = _unwrapped(checkpoint.tensors)
    state = max(states, key=lambda candidate: len(wanted & candidate.keys()))
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        keys = re.findall(r"size mismatch for (\S+):", str(error))
        if not keys:
            raise
        raise misfit(checkpoint.path, {"wrong shape": keys}) from error
    if missing or unexpected:
        raise misfit(checkpoint.path, {"missing": missing, "unexpected": unexpected})


def misfit(source: Path | str, problems: Mapping[str, Sequence[str]]) -> TipiError:
    found = [
        f"{problem}: {', '.join(keys[:4])}" + (f" and {len(keys) - 4} more" if keys[4:] else "")
        for problem, keys in problems.items()
        if keys
    ]
    return TipiError(
        f"the weights in {source} do not fit the model ({'; '.join(found)}); "
        "give the weights of a classifier with this architecture"
    )


def fingerprint(module: nn.Module) -> str:
    """A hash of the parameters and buffers, the same on any device and in any memory layout."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if torch.is_tensor(tensor):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _unwrapped(state: StateDict) -> list[StateDict]:
    """The state as it is, then with each further wrapper's prefix taken off."""
    if state and all(WRAPPER.match(key) for key in state):
        return [state, *_unwrapped({key.partition(".")[2]: state[key] for key in state})]
    return [state]
