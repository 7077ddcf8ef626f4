"""An adapter's state, and its file: safetensors, with one JSON record in the metadata."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.common.files import replacing
from tipi.core.status import Status
from tipi.methods.method import Method
from tipi.methods.step import HELD, Memory
from tipi.network.network import Network

FORMAT = "tipi-state"
VERSION = 1

File = str | os.PathLike[str]


@dataclass(frozen=True)
class State:
    """All that a stream changes. Reset, rollback and loading each restore one of these."""

    tensors: dict[str, Tensor]
    memory: Memory
    status: Status


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Whose state a file holds."""

    model: str
    """The fingerprint of the unadapted model."""
    method: str
    revision: int
    learning: list[str]
    """The parameters that learn, in the order of the vectors in the method's memory."""
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a file holds: how a state differs from that of a fresh adapter."""

    identity: Identity
    changes: State
    dropped: list[str]
    """Entries of a fresh adapter's memory that this one is without."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a command keeps in step with the state, such as its place in a stream."""


class Fingerprint:
    """Tells one model from another. It is taken on first use, and forks share it."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._value = ""

    def identify(self, network: Network, method: Method, origin: State) -> Identity:
        with self._lock:
            self._value = self._value or _digest(network.source(origin.tensors))
        return Identity(
            model=self._value,
            method=method.name,
            revision=method.revision,
            learning=network.learning_names,
            dtype=str(network.example.dtype),
        )


def record(state: State, origin: State, identity: Identity, *, exact: bool) -> Record:
    memory = _changed(state.memory, origin.memory)
    private = set() if exact else {name for name in memory if name.startswith(HELD)}
    memory = {name: tensor for name, tensor in memory.items() if name not in private}
    return Record(
        identity=identity,
        changes=State(_changed(state.tensors, origin.tensors), memory, state.status),
        dropped=[name for name in origin.memory if name not in state.memory or name in private],
    )


def check(saved: Record, own: Identity, path: File) -> None:
    if saved.identity.method != own.method:
        raise TipiError(
            f"{path} holds a state of the method {saved.identity.method}, not {own.method}; "
            "use that method, or another file"
        )
    if saved.identity.model != own.model:
        raise TipiError(
            f"{path} was adapted from another model, or other weights; use the unadapted model "
            "that it started from, or another file"
        )


def resumed(saved: Record, origin: State, own: Identity, like: Tensor) -> State:
    """The state that a record stands for. Memory starts afresh if its meaning has changed."""
    changes, then = saved.changes, saved.identity
    memory = origin.memory
    if (then.revision, then.learning) == (own.revision, own.learning):
        memory = {name: tensor for name, tensor in memory.items() if name not in saved.dropped}
        for name, tensor in changes.memory.items():
            converted = then.dtype != own.dtype and tensor.is_floating_point()
            memory[name] = tensor.to(like.device, like.dtype if converted else None)
    tensors = {name: tensor.to(like.device) for name, tensor in changes.tensors.items()}
    return State(origin.tensors | tensors, memory, changes.status)


def write(path: File, saved: Record) -> None:
    parts = {"model": saved.changes.tensors, "memory": saved.changes.memory}
    tensors = {
        # Copies, because safetensors refuses entries that share storage.
        f"{part}/{name}": t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for part, entries in parts.items()
        for name, t in entries.items()
    }
    header = {
        "version": VERSION,
        **asdict(saved.identity),
        "status": asdict(saved.changes.status),
        "dropped": saved.dropped,
        "notes": saved.notes,
        "checksum": _digest(tensors),
    }
    with replacing(Path(path), durably=True) as draft:
        # Through Python's own files, so that a full disk is an OSError.
        draft.write_bytes(safetensors.torch.save(tensors, {FORMAT: json.dumps(header)}))


def read(path: File) -> Record:
    damaged = f"{path} is truncated, damaged or not a saved state; use another copy"
    Path(path).open("rb").close()  # safetensors does not say which file it cannot open, or why
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if FORMAT not in metadata:
                raise TipiError(f"{path} is not a saved state; give a file that save() wrote")
            header = json.loads(metadata[FORMAT])
            if header["version"] > VERSION:
                raise TipiError(
                    f"{path} has format version {header['version']}, and this release reads up "
                    f"to {VERSION}; upgrade tipi-tta"
                )
            # Copies, because these are views of a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != _digest(tensors):
            raise TipiError(damaged)
        status = Status(**_fields_of(Status, header["status"]))
        return Record(
            identity=Identity(**_fields_of(Identity, header)),
            changes=State(_under("model/", tensors), _under("memory/", tensors), status),
            dropped=header["dropped"],
            notes=header["notes"],
        )
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise TipiError(damaged) from error


def _changed(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n: t for n, t in now.items() if n not in before or not torch.equal(t, before[n])}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _fields_of(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Releases may add fields or drop them."""
    return {item.name: values[item.name] for item in fields(kind) if item.name in values}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    """Part of the format. Values count as float32, so `.to()` does not make another model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        values = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        digest.update(json.dumps([name, list(tensor.shape)]).encode())
        digest.update(values.contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()
