"""Checkpoints: read without running code, and loaded only if they fit."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from tipi.common.errors import TipiError

type StateDict = dict[str, torch.Tensor]

# What DataParallel, Lightning and torch.compile put before every key.
WRAPPER = re.compile(r"(module|model|_orig_mod)\.")


def read_weights(path: Path) -> StateDict:
    """Read a safetensors file or a torch checkpoint, whatever its suffix."""
    state: Any
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # a length of eight bytes, then JSON
        file.seek(0)
        try:
            if is_safetensors:
                state = safetensors.torch.load_file(path)
            else:
                state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damaged files raise nearly any kind
            raise TipiError(
                f"{path} is not a whole safetensors file or a torch checkpoint of plain tensors "
                "(a web page, a cut-off download or a pickled model?); "
                "download it again, or save model.state_dict()"
            ) from error
    for entry in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(entry), Mapping):
            state = state[entry]
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise TipiError(f"{path} holds no named tensors; save model.state_dict()")
    return {str(key): value for key, value in state.items()}


def count_classes(state: StateDict, head: str) -> int | None:
    """The number of outputs of the layer named `head`, if the checkpoint has one."""
    for candidate in _unwrapped(state):
        if f"{head}.weight" in candidate:
            return len(candidate[f"{head}.weight"])
    return None


def load_weights(module: nn.Module, state: StateDict, source: Path) -> None:
    """Load every weight of `module` from `state`, or raise an error that names the keys."""
    wanted = module.state_dict().keys()
    state = max(_unwrapped(state), key=lambda candidate: len(wanted & candidate.keys()))
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        keys = re.findall(r"size mismatch for (\S+):", str(error))
        if not keys:
            raise
        raise misfit(source, {"wrong shape": keys}) from error
    if missing or unexpected:
        raise misfit(source, {"missing": missing, "unexpected": unexpected})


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
