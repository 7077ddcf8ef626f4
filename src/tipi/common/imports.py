"""The user's own code, named as `package.module:name`."""

import importlib
import re
import sys
from pathlib import Path

from tipi.common.errors import TipiError


def is_reference(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def resolve(name: str) -> object:
    """Import what a reference names, from an installed module or one in the current folder."""
    path, _, attribute = name.partition(":")
    # An installed command, unlike `python -m`, does not look in the current directory.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(path)
    except ImportError as error:
        if path.endswith(".py"):
            raise TipiError(f"{name} names a file; write {path[:-3]}:{attribute}") from error
        raise TipiError(
            f"cannot import {path} ({error}); install it, or run from the folder that holds it"
        ) from error
    if not hasattr(module, attribute):
        raise TipiError(f"{module} has no function {attribute}, nor such a class; check the name")
    return getattr(module, attribute)
