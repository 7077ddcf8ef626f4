"""Text in a CSV file that a spreadsheet will not run as a formula."""

import re

# Apostrophes that are already there count as part of the text, so that escaping can be undone.
_FORMULA = re.compile(r"'*\s*[=+@-]")


def escape_cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    text = text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(cell: str) -> str:
    text = cell.removeprefix("'") if _FORMULA.match(cell) else cell
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda byte: chr(int(byte[1], 16)), text)
