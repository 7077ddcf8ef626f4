"""`tipi export`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from extras import needs
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner
from zoo import LEARNERS, Wrapped, convnet, eager, images, play, stream

import tipi
from tipi.cli import app
from tipi.common.errors import TipiError
from tipi.export import formats
from tipi.models import Preprocessing, Pretrained

PREPROCESSING = Preprocessing((8, 8), (0.5,) * 3, (0.25,) * 3)


def build(change=lambda z: {"logits": z}):
    return Pretrained(Wrapped(change), PREPROCESSING, tuple("abcde"))


def branching():
    return build(lambda z: z if z.sum() > 0 else -z)


def without_norms():
    return Pretrained(convnet(lambda _: torch.nn.Identity()), PREPROCESSING)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = SimpleNamespace(build=build, branching=branching, without_norms=without_norms)
    monkeypatch.setitem(sys.modules, "made", made)


def saved(method=tipi.methods.DEFAULT, **options):
    adapter = tipi.adapt(build().module, method, **options)
    for x in stream(8):
        adapter(3 * x)
    adapter.save("s")
    return adapter


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def export(line, model="made:build"):
    return run(f"export {model} --state s {line}")


def open_safetensors(path):
    fresh = build().module.eval()
    fresh.load_state_dict(load_file(path), strict=True)
    return lambda x: fresh(x)["logits"]


def open_pt2(path):
    extra = {"tipi": ""}
    program = torch.export.load(path, extra_files=extra)
    assert json.loads(extra["tipi"])["labels"] == list("abcde")
    return program.module()


def open_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["tipi"])
    assert Preprocessing(**about["preprocessing"]) == PREPROCESSING
    assert session.get_inputs()[0].shape == ["batch", 3, 8, 8]
    return lambda x: torch.from_numpy(session.run(["output"], {"input": x.numpy()})[0])


@pytest.mark.parametrize(
    "opened", [open_safetensors, open_pt2, pytest.param(open_onnx, marks=needs("onnxruntime"))]
)
def test_each_format_answers_as_the_adapter_at_any_batch_size(opened):
    out = f"new/m.{opened.__name__.removeprefix('open_')}"
    adapter = saved(filter_rate=0) if opened is open_safetensors else saved()
    assert hasattr(adapter.export(), "input_filter") == (opened is not open_safetensors)
    assert export(f"--out {out}").exit_code == 0
    assert list(Path("new").iterdir()) == [Path(out)]
    model = opened(out)
    for x in (images(1), images(7)):
        expected = adapter.predict(x)["logits"]
        torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(build().module(x)["logits"], expected, atol=1e-3)


def test_weights_are_written_without_their_filter_only_if_asked():
    adapter = saved()
    with pytest.raises(TipiError, match="--no-input-filter"):
        export("--out m.safetensors")
    assert not Path("m.safetensors").exists()
    export("--out m.safetensors --no-input-filter")
    expected = adapter.export(input_filter=False)(images())["logits"]
    torch.testing.assert_close(open_safetensors("m.safetensors")(images()), expected)


def test_from_predict_to_export_and_back():
    np.save("a.npy", np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), dtype=np.uint8))
    run("predict made:build a.npy --method t3a --batch-size 20 --out o.jsonl --state s")
    export("--out m.safetensors")
    again = run("predict made:build a.npy --method source --weights m.safetensors").stdout
    first, second = (map(json.loads, t.splitlines()) for t in (Path("o.jsonl").read_text(), again))
    assert list(second) == [pytest.approx(row, abs=1e-5) for row in first]


def test_batch_statistics_need_per_sample_and_any_parameters_are_exported():
    adapter = saved("tent", parameters="features", rate=0.1)
    with pytest.raises(TipiError, match="--per-sample"):
        export("--out m.safetensors")
    export("--out m.safetensors --per-sample")
    expected = adapter.predict(images(1))["logits"]
    torch.testing.assert_close(open_safetensors("m.safetensors")(images(1)), expected)


@pytest.mark.parametrize("method", LEARNERS)
def test_a_model_without_norm_layers(method):
    adapter = eager(without_norms().module, method, parameters=["0.*", "8.bias"])
    play(adapter, stream(5))
    adapter.save("s")
    export("--out m.safetensors --per-sample --no-input-filter", "made:without_norms")
    expected = dict(adapter.export(per_sample=True, input_filter=False).state_dict())
    torch.testing.assert_close(load_file("m.safetensors"), expected, rtol=0, atol=0)


def test_tied_weights_load_strictly():
    norm = torch.nn.BatchNorm2d(8)
    model = convnet(lambda _: norm).to(memory_format=torch.channels_last)
    formats.write(Pretrained(model, PREPROCESSING), None, Path("m.safetensors"))
    torch.testing.assert_close(load_file("m.safetensors"), dict(model.state_dict()))


def test_mistakes_leave_every_file_as_it_was(monkeypatch):
    saved()
    other = build().module
    other.model[0].bias.data += 1
    Path("folder").mkdir()
    for name in ("w.safetensors", "folder/model.safetensors"):
        save_file(other.state_dict(), name)
    Path("m.pt2").write_text("mine")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    def refused(line, cause, **model):
        with pytest.raises(TipiError, match=cause):
            export(line, **model)
        assert {f: f.read_bytes() for f in Path().rglob("*") if f.is_file()} == before

    refused("--out m.pt", "name a .safetensors")
    refused("--out m.pt2", "--overwrite")
    refused("--out n.pt2 --state folder", "stream-NAME")
    refused("--out w.safetensors --weights w.safetensors --overwrite", "one of the inputs")
    refused("--out folder/model.safetensors --overwrite", "one of the inputs", model="folder")
    refused("--out n.pt2 --weights w.safetensors", "another model")
    refused("--out m.pt2 --overwrite", "cannot write this model", model="made:branching")
    monkeypatch.setitem(formats._GRAPHS, ".pt2", lambda *_: lambda x: torch.zeros(len(x), 5))
    refused("--out m.pt2 --overwrite", "other answers")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    refused("--out m.onnx", "`onnx` extra")


def test_a_users_method_is_exported_once_it_is_named():
    adapter = saved("own_method:Rolled", places=1)
    with pytest.raises(TipiError, match="--method module:Class"):
        export("--out m.safetensors")
    export("--out m.safetensors --method own_method:Rolled --option places=1")
    exported = open_safetensors("m.safetensors")(images())
    torch.testing.assert_close(exported, adapter.predict(images())["logits"])
    assert not torch.allclose(exported, build().module(images())["logits"])
