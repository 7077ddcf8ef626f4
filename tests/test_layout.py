"""The rules of docs/architecture.md."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

import tipi

PACKAGE = Path(tipi.__file__).parent
MODULES = sorted(PACKAGE.glob("*/**/*.py"))
APPLICATIONS = {"bench", "demo", "export", "predict", "serve"}
FOR_APPLICATIONS = {"common", "data", "methods", "models", "tipi"} | APPLICATIONS
MAY_IMPORT = {
    "common": set(),
    "data": {"common"},
    "models": {"common", "data"},
    "tasks": {"common"},
    "methods": {"common", "tasks", "core"},
    "core": {"common", "tasks", "methods"},
    "cli": FOR_APPLICATIONS,
} | dict.fromkeys(APPLICATIONS, FOR_APPLICATIONS)


def imports(folder):
    source = "".join(path.read_text() for path in (PACKAGE / folder).rglob("*.py"))
    return set(re.findall(r"^ *(?:from|import) (tipi\b[\w.]*)", source, re.MULTILINE))


@pytest.mark.parametrize("folder", sorted({path.relative_to(PACKAGE).parts[0] for path in MODULES}))
def test_imports_follow_the_layers(folder):
    layers = {module.removeprefix("tipi.").split(".")[0] for module in imports(folder)}
    assert layers - {folder} <= MAY_IMPORT[folder]


def test_methods_do_not_know_the_adapter():
    assert "tipi.core.network" in imports("methods")
    assert not imports("methods") & {"tipi.core.adapter", "tipi.core.entry", "tipi.core.storage"}


def test_no_two_types_share_a_name():
    places = defaultdict(list)
    for path in MODULES:
        for name in re.findall(
            r"^(?:class |type )?_?([A-Z][a-z]\w*)\b ?[=(:\[]", path.read_text(), re.M
        ):
            places[name].append(path.name)
    assert places["Adapter"] == ["adapter.py"]
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
