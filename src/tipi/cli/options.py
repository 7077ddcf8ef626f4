"""The arguments and options that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tipi.common.errors import TipiError

Model = Annotated[
    str, Argument(help="A timm or Hugging Face name, a folder, or package.module:factory.")
]
Weights = Annotated[Path | None, Option(help="A checkpoint for MODEL.")]
MethodName = Annotated[
    str | None, Option(help="A method's name, or module:Class.", show_default="tipi-stream")
]
Preset = Annotated[str | None, Option(help="The paper's settings for a data set.")]
Settings = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="A setting of the method. May be repeated."),
]
SourceImages = Annotated[
    Path | None,
    Option(
        help="A few hundred unlabelled images like the training ones: a folder, array or video."
    ),
]
Device = Annotated[
    str | None, Option(help="Such as cpu or cuda:1.", show_default="cuda if present")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing --out.")]
MayDownload = Annotated[
    bool, Option("--download", help="Fetch published data sets that are missing.")
]


def parse_settings(options: list[str] | None) -> dict[str, Any]:
    """Each value is read as in a suite file. A word needs no quotes, and `none` is None."""
    settings: dict[str, Any] = {}
    for option in options or ():
        key, equals, text = (part.strip() for part in option.partition("="))
        if not (equals and key.isidentifier()):
            raise TipiError(f"--option {option} is not KEY=VALUE; write such as --option rate=0.01")
        if key in settings:
            raise TipiError(f"--option {key} is given twice; keep one")
        settings[key] = _value(text)
    return settings


def _value(text: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
