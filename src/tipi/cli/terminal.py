"""Where commands write their progress, notes and errors."""

import re
from typing import Any, override

from rich.console import Console
from rich.text import Text

# Control codes but for tab and newline, marks that reorder text, and bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


class EscapingConsole(Console):
    """Messages quote file names and labels, which may hold anything."""

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


console = EscapingConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
