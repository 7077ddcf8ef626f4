"""An adapter's state in a file (safetensors, with a JSON header), and in a `state_dict`."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.common.files import replacing
from tipi.core import migrations
from tipi.core.copying import example
from tipi.core.network import Network
from tipi.core.state import AdapterState, flatten, unflatten
from tipi.core.status import Status
from tipi.methods import Method

FORMAT = "tipi-state"
VERSION = 2

type File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Whose state a file holds."""

    model: str
    """The fingerprint of the unadapted model."""
    method: str
    revision: int
    learning: list[str]
    """The parameters that learn, in the order of the vectors in the state."""


class Fingerprint:
    """Tells one model from another. It is taken on first use, and forks share it."""

    value = ""

    def identify(self, network: Network, method: Method, origin: AdapterState) -> Identity:
        if not self.value:
            tensors = dict(network.model.named_parameters()) | origin.model
            self.value = _digest(
                {n: tensors[n] for n in network.model.state_dict() if n in tensors}
            )
        learning = network.state.learning_names
        return Identity(
            model=self.value, method=method.name, revision=method.revision, learning=learning
        )


@dataclass(frozen=True)
class Changes:
    """How a flattened state differs from that of a fresh adapter."""

    tensors: dict[str, Tensor]
    dropped: list[str]
    """The names that a fresh adapter has, and this state is without."""

    @property
    def model_names(self) -> list[str]:
        return list(_under("model/", self.tensors))

    def applied_to(self, origin: AdapterState, like: Tensor) -> AdapterState:
        kept = {n: t for n, t in flatten(origin, inputs=True).items() if n not in self.dropped}
        return unflatten(origin, kept | _moved(self.tensors, like))


def changes(state: AdapterState, origin: AdapterState, *, inputs: bool) -> Changes:
    now, then = flatten(state, inputs=inputs), flatten(origin, inputs=True)
    changed = {n: t for n, t in now.items() if n not in then or not t.equal(then[n].to(t.device))}
    return Changes(changed, [name for name in then if name not in now])


def write(path: File, saved: Changes, identity: Identity, status: Status, notes: Any) -> None:
    # Copies, because safetensors refuses entries that share storage.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in saved.tensors.items()
    }
    header = {
        "version": VERSION,
        **asdict(identity),
        "status": asdict(status),
        "dropped": saved.dropped,
        "notes": notes or {},
        "checksum": _digest(tensors),
    }
    with replacing(Path(path), durably=True) as draft:
        # Through Python's own files, so that a full disk is an OSError.
        draft.write_bytes(safetensors.torch.save(tensors, {FORMAT: json.dumps(header)}))


def read(path: File, own: Identity, method: Method, origin: AdapterState) -> Changes:
    """A file's changes. The method starts afresh if its state has another meaning there."""
    header, tensors = read_file(path)
    if header["version"] == 1:
        header, tensors = migrations.from_version_1(header, tensors, method, origin)
    if header["method"] != own.method:
        raise TipiError(
            f"{path} holds a state of the method {header['method']}, not {own.method}; "
            "use that method, or another file"
        )
    if header["model"] != own.model:
        raise TipiError(
            f"{path} was adapted from another model, or other weights; use the unadapted model "
            "that it started from, or another file"
        )
    if (header["revision"], header["learning"]) == (own.revision, own.learning):
        return Changes(tensors, header["dropped"])
    return Changes({n: t for n, t in tensors.items() if n.startswith(("model/", "counts/"))}, [])


def read_file(path: File) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors, checked."""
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
        wanted = {*Identity.__annotations__, "status", "dropped", "notes"}
        if header["checksum"] != _digest(tensors) or wanted - header.keys():
            raise TipiError(damaged)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise TipiError(damaged) from error
    return header, tensors


def to_state_dict(
    state: AdapterState, origin: AdapterState, network: Network, method: Method
) -> dict[str, Tensor]:
    """The origin goes too, since a `state_dict` is often loaded into an untrained model."""
    entries = {"owner": _owner(network, method)}
    for part, value in (("now", state), ("origin", origin)):
        tensors = flatten(value, inputs=value is origin)  # which has seen nothing of the stream
        entries |= {f"{part}/{name}": tensor.clone() for name, tensor in tensors.items()}
    return entries


def from_state_dict(
    entries: dict[str, Tensor], like: AdapterState, network: Network, method: Method
) -> tuple[AdapterState, AdapterState]:
    if entries["owner"].tolist() != _owner(network, method).tolist():
        raise TipiError(
            f"this state_dict is not of {method.name} with these parameters; build the adapter as "
            "it was built then"
        )
    entries = _moved(entries, example(network))
    network.state.include(_under("origin/model/", entries))
    return unflatten(like, entries, "now/"), unflatten(like, entries, "origin/")


def _owner(network: Network, method: Method) -> Tensor:
    owner = json.dumps([method.name, method.revision, network.state.learning_names])
    return torch.tensor(list(hashlib.sha256(owner.encode()).digest()), dtype=torch.uint8)


def _moved(tensors: Mapping[str, Tensor], like: Tensor) -> dict[str, Tensor]:
    """Copies on the adapter's device, and in its type if they had another adapter's."""
    wide = (torch.float32, torch.float64)
    return {
        name: tensor.to(like.device, like.dtype if tensor.dtype in wide else None, copy=True)
        for name, tensor in tensors.items()
    }


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    """Part of the format. Values count as float32, so `.to()` does not make another model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        values = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        digest.update(json.dumps([name, list(tensor.shape)]).encode())
        digest.update(values.contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()
