"""Finding a method by its name, and resolving its settings."""

import dataclasses
from typing import Any

from tipi.common.errors import TipiError
from tipi.common.imports import is_reference, resolve
from tipi.common.registry import Registry
from tipi.methods.method import PRESETS, Method

METHODS = Registry[type[Method]]("method")
DEFAULT = "tipi-stream"


def find_method(method: str | type[Method]) -> type[Method]:
    """The class that a name or `module:Class` stands for."""
    found: Any = method
    if isinstance(method, str):
        found = resolve(method) if is_reference(method) else METHODS[method]
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise TipiError(f"{method} is not a method; derive it from tipi.methods.Method or Learner")
    return found


def configure(
    method: str | Method | type[Method], /, preset: str | None = None, **options: Any
) -> Method:
    """Resolve a method's settings: its defaults, then the preset's, then `options`."""
    if preset is not None and isinstance(method, Method):
        raise TipiError("a preset would overwrite the settings given; pass the method's name")
    if preset is not None and preset not in PRESETS:
        raise TipiError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    kind = type(method) if isinstance(method, Method) else find_method(method)
    known = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := [name for name in options if name not in known]:
        raise TipiError(
            f"{kind.name} has no option {', '.join(unknown)}; its options are {', '.join(known)}"
        )
    if isinstance(method, Method):
        return dataclasses.replace(method, **options)
    options = {**kind.presets.get(preset or "", {}), **options}
    for name, field in known.items():
        if field.default is field.default_factory and field.init and name not in options:
            raise TipiError(f"{kind.name}'s option {name} has no default; give it a value")
    return kind(**options)
