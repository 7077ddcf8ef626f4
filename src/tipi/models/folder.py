"""A model's folder, as timm, transformers or `tipi train` writes it.

`tipi train` writes the folder that the model's own library would save, so that the library's
support for its old files keeps it readable, plus a record of the preprocessing, the labels, the
task and the training, and a summary of the training images for the default method.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from tipi.common.errors import TipiError
from tipi.common.files import replacing
from tipi.common.problem_types import declare_task, infer_task
from tipi.models import builtin
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.weights import load_weights, read_weights

FORMAT = 1
CONFIG = "config.json"
RECORD = "tipi.json"
WEIGHTS = "model.safetensors"
SUMMARY = "source_summary.tipi"
"""In safetensors' format, under a suffix that no library takes for weights."""


def check_vacant(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise TipiError(f"{path} already exists; choose a new folder, or remove that one")


def save(model: Pretrained, path: Path, training: Mapping[str, object]) -> None:
    """Write a built-in, timm or transformers model, leaving it contiguous and on the CPU."""
    module: Any = model.module
    module.to("cpu", memory_format=torch.contiguous_format)  # safetensors takes no other layout
    record = {
        "format": FORMAT,
        "library": library_of(module),
        "architecture": getattr(module, "builtin_name", None),
        "preprocessing": asdict(model.preprocessing),
        "labels": model.labels,
        "ids": model.ids,
        "task": model.task,
        "training": training,
    }
    try:
        with replacing(path) as draft:
            _write(model, record, draft)
            check_vacant(path)
    except (OSError, SafetensorError) as error:  # neither names the file when the disk is full
        file = path / WEIGHTS if isinstance(error, SafetensorError) else path
        cause = getattr(error, "strerror", None) or error
        raise TipiError(
            f"cannot write {file} ({cause}); make room, or choose another folder"
        ) from error


def _write(model: Pretrained, record: Mapping[str, object], path: Path) -> None:
    module: Any = model.module
    path.mkdir()
    if record["library"] == "tipi":
        safetensors.torch.save_file(module.state_dict(), path / WEIGHTS)
    elif record["library"] == "timm":
        from tipi.models import from_timm

        from_timm.save(model, path)
    else:
        module.save_pretrained(path)
    if summary := getattr(module, "source_summary", None):
        (path / SUMMARY).write_bytes(safetensors.torch.save(summary))
    (path / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    for file in path.glob("*.safetensors"):  # which safetensors leaves to its owner alone
        shutil.copymode(path / RECORD, file)


def holds_model(name: str) -> bool:
    return any(Path(name, file).expanduser().is_file() for file in (RECORD, CONFIG))


def load(name: str, weights: Path | None) -> Pretrained:
    path = Path(name).expanduser()
    if not (path / RECORD).is_file():
        return from_library(str(path), path / CONFIG, "local-dir", weights)
    library, architecture, description = _read_record(path)
    if library == "tipi" and architecture in builtin.ARCHITECTURES:
        module = builtin.load(architecture, path / WEIGHTS).module
    elif library == "timm":
        from tipi.models import from_timm

        module = from_timm.load(f"local-dir:{path}", None).module
    elif library == "transformers":
        from tipi.models import from_transformers

        module = from_transformers.load_module(str(path), weights)
    else:
        raise TipiError(f"{path} holds a {architecture or library} model; upgrade tipi to read it")
    if weights is not None and library != "transformers":
        load_weights(module, read_weights(weights))
    return _described(module, description, path)


def as_trained(model: Pretrained, weights: Path) -> Pretrained:
    """Weights that lie in a folder from `tipi train` keep its preprocessing, labels and task."""
    if weights.name != WEIGHTS or not weights.with_name(RECORD).is_file():
        return model
    *_, description = _read_record(weights.parent)
    return _described(model.module, description, weights.parent)


def _read_record(path: Path) -> tuple[str, str | None, dict[str, Any]]:
    """The model's library, its built-in architecture, and the fields of its `Pretrained`."""
    record = read_json(path / RECORD)
    try:
        if record["format"] > FORMAT:
            raise TipiError(
                f"{path} has format {record['format']}, and this tipi reads up to {FORMAT}; "
                "upgrade tipi"
            )
        description = {
            "preprocessing": Preprocessing(**record["preprocessing"]),
            **{key: tuple(record[key]) if record[key] else None for key in ("labels", "ids")},
            "task": record.get("task", "classification"),
        }
        return record["library"], record["architecture"], description
    except (KeyError, TypeError) as error:
        raise TipiError(f"{path / RECORD} is damaged ({error!r}); restore the file") from error


def _described(module: torch.nn.Module, description: Mapping[str, Any], path: Path) -> Pretrained:
    if (file := path / SUMMARY).is_file():
        try:
            vars(module)["source_summary"] = safetensors.torch.load(file.read_bytes())
        except SafetensorError as error:
            raise TipiError(f"{file} is damaged; restore the file, or delete it") from error
    # The library's own file may still give the task of the model that training started from.
    declare_task(module, description["task"])
    return Pretrained(module, **description)


def from_library(name: str, config: Path, timm_source: str, weights: Path | None) -> Pretrained:
    from tipi.models import from_timm, from_transformers

    settings = read_json(config)
    if "architecture" not in settings:  # transformers writes "architectures", in the plural
        return from_transformers.load(name, weights)
    model = from_timm.load(f"{timm_source}:{name}", weights)
    if problem_type := settings.get("problem_type"):  # of a timm model that transformers trained
        return replace(model, task=infer_task(settings.get("num_classes"), problem_type))
    return model


def library_of(module: torch.nn.Module) -> str:
    marks = {"tipi": "builtin_name", "transformers": "save_pretrained", "timm": "pretrained_cfg"}
    for library, attribute in marks.items():
        if hasattr(module, attribute):
            return library
    raise TipiError(
        f"a model folder cannot hold a {type(module).__name__}; "
        "train it from Python with tipi.models.train"
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TipiError(f"{path} is not a JSON object ({error}); restore the file") from error
