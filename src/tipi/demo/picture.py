"""How the demo's own picture, which it may draw again, is told from a user's file."""

import struct
from pathlib import Path

DEFAULT_PICTURE = Path("tipi-demo.png")
CREATOR = "tipi demo, which replaces this file when it runs again"
"""Goes into the picture's metadata, which PNG, SVG and PDF all keep as plain text."""
# That release set no creator, so its picture is known by its name, its size and its library.
_RELEASE_0_1 = b"IHDR" + struct.pack(">II", 1350, 675), b"Software\0Matplotlib"


def is_ours(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    unmarked = path.name == DEFAULT_PICTURE.name and all(sign in content for sign in _RELEASE_0_1)
    return CREATOR.encode() in content or unmarked
