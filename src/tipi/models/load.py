"""What a MODEL argument means."""

import difflib
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tipi.common.errors import TipiError
from tipi.common.imports import is_reference
from tipi.models import builtin, folder
from tipi.models.pretrained import Pretrained

HUB_NAME = re.compile(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*")

# Each module that has `load(name, weights)`, and the test for a name of its own. The first to pass
# is imported and loads the model. A module's `names()`, if any, are suggested after a misspelling.
SOURCES: dict[str, Callable[[str], object]] = {
    "folder": folder.holds_model,
    "builtin": lambda name: name in builtin.ARCHITECTURES,
    "factory": is_reference,
    "hub": lambda name: HUB_NAME.fullmatch(name) and not Path(name).exists(),
    "from_timm": lambda name: name in _module("from_timm").names(),
}


def load_model(name: str, weights: Path | None = None) -> Pretrained:
    """Load a classifier in evaluation mode, with its preprocessing and label names.

    `name` is a local folder, a built-in architecture, `package.module:factory`, a Hugging Face
    repository or a timm name. `weights` replaces whatever weights come with it.
    """
    model = find(str(name), None if weights is None else Path(weights).expanduser())
    if getattr(model.module, "num_classes", None) == 0:
        raise TipiError(f"{name} has no classification head; give it one with `tipi train`")
    model.module.eval()
    return model


def find(name: str, weights: Path | None) -> Pretrained:
    """The model as it is stored, which may be a backbone with no head."""
    for source, accepts in SOURCES.items():
        if accepts(name):
            model: Pretrained = _module(source).load(name, weights)
            return model if weights is None else folder.as_trained(model, weights)
    path = Path(name).expanduser()
    if path.is_dir():
        raise TipiError(
            f"{name} holds no {folder.RECORD} or {folder.CONFIG}; give a model's folder"
        )
    if path.exists():
        raise TipiError(f"{name} is a file; name the architecture, and give this as its weights")
    known = {each for source in SOURCES for each in getattr(_module(source), "names", list)()}
    close = difflib.get_close_matches(name, known)
    raise TipiError(
        f"no model or folder is called {name}; "
        + (
            f"did you mean {', '.join(close)}?"
            if close
            else "give a timm name, a Hugging Face repository, a folder or package.module:factory"
        )
    )


def _module(source: str) -> ModuleType:
    return import_module(f"tipi.models.{source}")
