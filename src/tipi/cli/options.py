"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(help="A timm or Hugging Face name, a folder, or package.module:factory.")
]
Weights = Annotated[Path | None, Option(help="A checkpoint for MODEL.")]
Method = Annotated[
    str | None, Option(help="How to adapt; `source` does not.", show_default="tipi-stream")
]
Preset = Annotated[str | None, Option(help="The paper's settings for a data set.")]
Device = Annotated[
    str | None, Option(help="Such as cpu or cuda:1.", show_default="cuda if present")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing --out.")]
Download = Annotated[bool, Option("--download", help="Fetch published data sets that are missing.")]
