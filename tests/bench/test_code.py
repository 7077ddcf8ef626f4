import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from bench import colour_model

import tipi
from tipi.bench import code, local, samples
from tipi.bench.cell import harness_code, method_code, model_code, model_fingerprint
from tipi.bench.syntax import Reference
from tipi.data.streams import Shift
from tipi.methods import METHODS

PROJECT = {
    "__init__.py": "from .net import build\nfrom .other import unused\nfrom . import patches\n",
    "net.py": """
import tipi.models
from torch import nn

import mine.maths
from .parts.scaling import scale

class Net(nn.Module):
    def forward(self, x):
        from .late import offset
        return scale(mine.maths.pool(x)) + offset

def build():
    return tipi.models.Pretrained(Net(), tipi.models.Preprocessing((8, 8), (0,) * 3, (1,) * 3))
""",
    "maths.py": "def pool(x):\n    return x.mean((2, 3)) * 1\n",
    "parts/scaling.py": "from ..constants import *\ndef scale(x):\n    return x * FACTOR\n",
    "constants.py": "FACTOR = 1\n",
    "late.py": "offset = 1\n",
    "patches.py": "level = 1\n",
    "other.py": "unused = 1\n",
    "methods.py": "from tipi.methods import Tent\nfrom .other import unused\nclass Mine(Tent): ...",
}


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


@pytest.fixture
def project(bench, monkeypatch):
    """A user's package, whose model the suite names."""
    for name, text in PROJECT.items():
        (path := bench.folder / "code/mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(bench.folder / "code")
    bench.edit("bench.colour_model", "mine")
    yield bench.folder / "code/mine"
    forget()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("net.py", "+ offset", "- offset"),
        ("net.py", "return tipi", "import os; return tipi"),
        *((f"{name}.py", "1", "-1") for name in ("maths", "constants", "late", "patches")),
        ("parts/scaling.py", "x *", "x /"),
    ],
)
def test_an_edit_to_a_model_or_its_helpers_makes_new_cells(bench, project, file, old, new):
    before = bench.ids()
    edit(project / file, old, new)
    assert bench.ids().isdisjoint(before)


def test_comments_layout_place_and_unused_modules_make_no_new_cells(bench, project, monkeypatch):
    before = bench.ids()
    edit(project / "maths.py", "return x.mean((2, 3))", '"""Pools."""\n\n    return x.mean((2,3,))')
    edit(project / "late.py", "\n", "  # why\r\n")
    edit(project / "other.py", "1", "2")
    monkeypatch.syspath_prepend(shutil.move(project.parent, bench.folder / "moved"))
    forget()
    assert bench.ids() == before


def test_a_users_method_is_known_by_its_own_helpers(project):
    kind = importlib.import_module("mine.methods").Mine
    before = method_code(kind)
    edit(project / "maths.py", "1", "2")
    assert method_code(kind) == before
    edit(project / "other.py", "1", "2")
    assert method_code(kind) != before


def test_a_model_loaded_by_its_path_is_known_by_its_code(project):
    spec = importlib.util.spec_from_file_location("mine.by_path", project / "net.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    before = model_code("a folder", module.build())
    edit(project / "net.py", "+ offset", "- offset")
    assert model_code("a folder", module.build()) != before


def test_a_layers_setting_counts_though_its_repr_omits_it():
    models = colour_model.build(), colour_model.build()
    for heads, model in enumerate(models):
        model.module[1].heads = heads
    assert model_fingerprint(models[0]) != model_fingerprint(models[1])


def test_a_library_counts_by_its_version_and_a_local_install_by_its_files(project, monkeypatch):
    monkeypatch.setattr(code, "_installed", lambda: {"mine": ["mine"]})
    monkeypatch.setattr(code, "_release", code._release.__wrapped__)
    (about := project.with_name("mine-1.dist-info")).mkdir()

    def install(version, checksum):
        (about / "METADATA").write_text(f"Name: mine\nVersion: {version}\n")
        (about / "RECORD").write_text(f"mine/net.py,sha256={checksum},1\n")
        return code.code_fingerprint([Reference("mine", ("build",))])

    assert install(1, "a") == install(1, "b") != install(2, "a")
    (about / "direct_url.json").write_text(json.dumps({"url": "file:///mine", "dir_info": {}}))
    assert install(1, "a") != install(1, "b")


@pytest.fixture
def edit_tipi(monkeypatch):
    """Makes one of tipi's own modules read as if a line had been added to it."""
    read = Path.read_bytes

    def change(module):
        file = Path(importlib.import_module(module).__file__)
        assert Path(tipi.__file__).parent in file.parents
        monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"\nx = 1" * (p == file))

    return change


def ids_by_method(bench):
    return {entry.method: entry.cell.id for entry in bench.plan()}


@pytest.mark.parametrize(
    ("module", "rerun"),
    [
        (METHODS["t3a"].__module__, {"t3a"}),
        (METHODS["tipi-stream"].__module__, {"tipi-stream"}),
        (METHODS["tipi"].__module__, {"tipi", "tipi-eata"}),
        (tipi.Adapter.__module__, {"tipi", "tipi-eata", "tipi-stream", "t3a", "source"}),
        ("tipi.bench.report", set()),
        ("tipi.serve.limits", set()),
        ("tipi.cli.bench", set()),
    ],
)
def test_an_edit_to_tipi_reruns_the_cells_that_run_it(bench, edit_tipi, module, rerun):
    for name in ("tipi-eata", "tipi-stream", "t3a", "source"):
        bench.add(f'[[methods]]\nname = "{name}"')
    before = ids_by_method(bench)
    edit_tipi(module)
    assert {name for name, cell in ids_by_method(bench).items() if cell != before[name]} == rerun


def test_no_method_is_part_of_what_all_cells_share(edit_tipi):
    before = harness_code()
    for kind in METHODS.values():
        edit_tipi(kind.__module__)
        assert harness_code() == before


def test_code_edited_during_a_run_is_not_recorded_as_the_old(bench, project):
    cell = bench.plan()[0].cell
    edit(project / "late.py", "1", "22")
    [(_, outcome)] = local.execute([cell], workers=1)
    assert "not the same as when the run began: model_code;" in outcome.reason


@pytest.mark.parametrize(
    ("module", "shift"),
    [("tipi.data.corruptions.weather", Shift("fog", 1)), ("tipi.models.preprocessing", Shift())],
)
def test_an_edit_to_the_code_that_makes_images_makes_them_again(bench, edit_tipi, module, shift):
    def cached_file():
        """As a new run finds it."""
        fresh = importlib.util.module_from_spec(samples.__spec__)
        samples.__spec__.loader.exec_module(fresh)
        sample = fresh.Sample(str(bench.folder / "colours.npz"), None, None, 2, True)
        return sample.load(shift, colour_model.build()).images.filename

    before = cached_file()
    assert cached_file() == before
    edit_tipi(module)
    assert cached_file() != before
