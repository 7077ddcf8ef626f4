"""The methods. Each is a frozen dataclass of its settings, and holds no state."""

import dataclasses
from typing import Any

from tipi.common.errors import TipiError
from tipi.methods.baselines import Bn, Source, Tent
from tipi.methods.deyo import Deyo
from tipi.methods.eata import Eata, TipiEata
from tipi.methods.method import PRESETS, Learner, Method
from tipi.methods.roid import Roid
from tipi.methods.sar import Sar
from tipi.methods.step import Step
from tipi.methods.stream import TipiStream
from tipi.methods.t3a import T3a
from tipi.methods.tipi import Tipi
from tipi.methods.transformations import Search, TransformationSet

__all__ = [
    "DEFAULT",
    "METHODS",
    "PRESETS",
    "Bn",
    "Deyo",
    "Eata",
    "Learner",
    "Method",
    "Roid",
    "Sar",
    "Search",
    "Source",
    "Step",
    "T3a",
    "Tent",
    "Tipi",
    "TipiEata",
    "TipiStream",
    "TransformationSet",
    "configure",
]

METHODS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (TipiStream, Tipi, TipiEata, Source, Bn, Tent, T3a, Eata, Sar, Deyo, Roid)
}
DEFAULT = TipiStream.name


def configure(method: str | Method, preset: str | None = None, **options: Any) -> Method:
    """Resolve a method's settings: its defaults, then the preset's, then `options`."""
    if not isinstance(method, Method):
        if method not in METHODS:
            raise TipiError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
        method = METHODS[method]()
    elif preset is not None:
        raise TipiError("a preset would overwrite the settings given; pass the method's name")
    if preset is not None and preset not in PRESETS:
        raise TipiError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    known = [field.name for field in dataclasses.fields(method)]
    if unknown := [name for name in options if name not in known]:
        raise TipiError(
            f"{method.name} has no option {', '.join(unknown)}; its options are {', '.join(known)}"
        )
    return dataclasses.replace(method, **{**method.presets.get(preset or "", {}), **options})
