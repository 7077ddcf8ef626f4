"""A model's folder, as timm, transformers or `tipi train` writes it.

`tipi train` writes the folder that the model's own library would save, so that the library's
support for its old files keeps it readable, plus a record of the preprocessing, the labels and
the training.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tipi.common.errors import TipiError
from tipi.common.files import replacing
from tipi.models import builtin
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.weights import load_weights, read_weights

FORMAT = 1
CONFIG = "config.json"
RECORD = "tipi.json"
WEIGHTS = "model.safetensors"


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
        "training": training,
    }
    with replacing(path) as draft:
        draft.mkdir()
        if record["library"] == "tipi":
            safetensors.torch.save_file(module.state_dict(), draft / WEIGHTS)
        elif record["library"] == "timm":
            from tipi.models import from_timm

            from_timm.save(model, draft)
        else:
            module.save_pretrained(draft)
        (draft / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        for file in draft.glob("*.safetensors"):  # which safetensors leaves to its owner alone
            shutil.copymode(draft / RECORD, file)
        check_vacant(path)


def holds_model(name: str) -> bool:
    return any(Path(name, file).expanduser().is_file() for file in (RECORD, CONFIG))


def load(name: str, weights: Path | None) -> Pretrained:
    path = Path(name).expanduser()
    if not (path / RECORD).is_file():
        return from_library(str(path), path / CONFIG, "local-dir", weights)
    record = read_json(path / RECORD)
    try:
        if record["format"] > FORMAT:
            raise TipiError(
                f"{path} has format {record['format']}, and this tipi reads up to {FORMAT}; "
                "upgrade tipi"
            )
        preprocessing = Preprocessing(**record["preprocessing"])
        labels, ids = (tuple(record[key]) if record[key] else None for key in ("labels", "ids"))
        library, architecture = record["library"], record["architecture"]
    except (KeyError, TypeError) as error:
        raise TipiError(f"{path / RECORD} is damaged ({error!r}); restore the file") from error
    if library == "tipi" and architecture in builtin.ARCHITECTURES:
        module = builtin.load(architecture, path / WEIGHTS).module
    elif library == "timm":
        from tipi.models import from_timm

        module = from_timm.load(f"local-dir:{path}", None).module
    elif library == "transformers":
        from tipi.models import from_transformers

        module = from_transformers.load_module(str(path))
    else:
        raise TipiError(f"{path} holds a {architecture or library} model; upgrade tipi to read it")
    if weights is not None:
        load_weights(module, read_weights(weights), weights)
    return Pretrained(module, preprocessing, labels, ids)


def from_library(name: str, config: Path, timm_source: str, weights: Path | None) -> Pretrained:
    from tipi.models import from_timm, from_transformers

    # transformers writes "architectures", in the plural.
    if "architecture" in read_json(config):
        return from_timm.load(f"{timm_source}:{name}", weights)
    return from_transformers.load(name, weights)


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
