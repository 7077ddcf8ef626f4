"""The options of the commands that read image files."""

from typing import Annotated

from typer import Option

BitDepth = Annotated[
    int | None,
    Option(
        min=8,
        max=16,
        help="The bits in use in 16-bit images and arrays, such as 12.",
        show_default="as the file declares",
    ),
]
