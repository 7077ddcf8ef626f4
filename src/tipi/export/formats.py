"""An adapted model as a file that runs without this library. Each is tried before it is kept."""

import importlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.files import replacing
from tipi.models import Pretrained

Runner = Callable[[Tensor], Tensor]
Scores = Callable[[Any], Tensor]
"""Finds the scores in what the model returns."""

_TOLERANCE = 1e-3  # of the largest score


def check_format(out: Path) -> None:
    """Refuse a destination before any work is done."""
    if out.suffix.lower() not in (".safetensors", *_GRAPHS) or out.is_dir():
        raise TipiError(
            f"cannot tell the format for --out {out}; name a .safetensors, .pt2 or .onnx file"
        )
    for package in ("onnx", "onnxscript", "onnxruntime") if out.suffix.lower() == ".onnx" else ():
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise TipiError(
                "ONNX needs the `onnx` extra; install it with "
                "`pip install onnx onnxscript onnxruntime`"
            ) from error


def write(model: Pretrained, scores: Scores, out: Path) -> None:
    """Write `model` in the format that `out` names, with its preprocessing and label names."""
    about = json.dumps({"preprocessing": asdict(model.preprocessing), "labels": model.labels})
    with replacing(out, durably=True) as draft:
        if out.suffix.lower() in _GRAPHS:
            _write_graph(model, scores, about, draft)
        elif hasattr(model.module, "input_filter"):
            raise TipiError(
                "this state has an input filter, which weights cannot hold; write .pt2 or .onnx, "
                "or give --no-input-filter for the weights alone, which give other answers"
            )
        else:
            # A copy under each name, so that a model with tied weights loads strictly too.
            tensors = {
                name: tensor.clone(memory_format=torch.contiguous_format)
                for name, tensor in model.module.state_dict().items()
            }
            draft.write_bytes(safetensors.torch.save(tensors, {"format": "pt", "tipi": about}))


class _TensorOutput(nn.Module):
    """One tensor in and one out, since a library's own output type would be needed to load it."""

    def __init__(self, model: nn.Module, scores: Scores) -> None:
        super().__init__()
        self.model, self.scores = model, scores

    def forward(self, input: Tensor) -> Tensor:
        output = self.model(input)
        return output if isinstance(output, Tensor) else self.scores(output)


def _write_graph(model: Pretrained, scores: Scores, about: str, path: Path) -> None:
    module = _TensorOutput(model.module, scores).float().eval()
    pixels = np.random.default_rng(0).integers(0, 256, (3, *model.preprocessing.size, 3), np.uint8)
    x = model.preprocessing.tensor(pixels)
    remedy = "write .safetensors instead"
    try:
        with _quiet():
            # An example batch of one would be taken for a constant.
            example, batch = (x[:2].clone(),), ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(module, example, dynamic_shapes=batch)
            run = _GRAPHS[path.suffix.lower()](program, about, path)
            with torch.no_grad():
                pairs = [(run(part), module(part)) for part in (x[:1], x)]
    except OSError, TipiError:
        raise
    except Exception as error:  # the tracer, the converter and the runtime each have their own
        cause = str(error).strip().partition("\n")[0][:300]
        raise TipiError(f"cannot write this model as {path.suffix} ({cause}); {remedy}") from error
    for theirs, ours in pairs:
        allowed = _TOLERANCE * ours.nan_to_num(0, 0, 0).abs().max().item()
        if theirs.shape != ours.shape or not theirs.allclose(ours, rtol=0, atol=allowed):
            raise TipiError(f"as {path.suffix}, this model gives other answers; {remedy}")


def _pt2(program: torch.export.ExportedProgram, about: str, path: Path) -> Runner:
    archive = io.BytesIO()  # so that a full disk is an OSError
    torch.export.save(program, archive, extra_files={"tipi": about})
    path.write_bytes(archive.getbuffer())
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _onnx(program: torch.export.ExportedProgram, about: str, path: Path) -> Runner:
    import onnxruntime  # type: ignore[import-untyped]

    converted: Any = torch.onnx.export(
        program, output_names=["output"], dynamic_shapes=({0: "batch"},), verbose=False
    )
    converted.model.metadata_props["tipi"] = about
    converted.save(path, external_data=False)
    if list(path.parent.iterdir()) != [path]:  # torch has put the weights in a second file
        raise TipiError("this model is too large for one ONNX file; write .pt2 instead")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


_GRAPHS = {".pt2": _pt2, ".onnx": _onnx}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals. The trial run is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
