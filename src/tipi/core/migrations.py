"""Reading the saved states of earlier releases."""

from typing import Any

import torch
from torch import Tensor

from tipi.core.state import AdapterState
from tipi.methods import Method

_ADAM = {"steps", "mean", "square"}
_FIELDS = {"held features": "features", "held inputs": "buffer"}
_AVERAGES = {"recent", "loss"}


def from_version_1(
    header: dict[str, Any], tensors: dict[str, Tensor], method: Method, origin: AdapterState
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Version 1 had one dictionary, `memory`, for the method and its optimiser alike."""
    memory = {n.removeprefix("memory/"): t for n, t in tensors.items() if n.startswith("memory/")}
    optimizer = {"velocity", *(_ADAM if memory.keys() >= _ADAM else ())} if method.learns else ()
    typed = not isinstance(origin.method, dict)

    def renamed(name: str) -> str:
        if name in optimizer:
            return f"optimizer/{name}"
        if typed and name in _AVERAGES:
            return f"method/{name}/value"
        return f"method/{_FIELDS.get(name, name) if typed else name}"

    status = header["status"]
    counts = {f"counts/{name}": status[name] for name in ("samples", "batches", "updates")}
    counts |= {f"counts/skipped/{reason}": n for reason, n in status["skipped"].items()}
    counts |= {f"method/{name}/count": 1 for name in _AVERAGES & memory.keys() if typed}
    migrated = {name: tensor for name, tensor in tensors.items() if name.startswith("model/")}
    migrated |= {renamed(name): tensor for name, tensor in memory.items()}
    migrated |= {name: torch.tensor(count) for name, count in counts.items()}

    # A method with no name of its own went by that of the class it was derived from.
    names = (vars(kind).get("name", ":") for kind in type(method).__mro__)
    inherited = next(name for name in names if ":" not in name)
    name = method.name if header["method"] == inherited else header["method"]
    return header | {"method": name, "dropped": list(map(renamed, header["dropped"]))}, migrated
