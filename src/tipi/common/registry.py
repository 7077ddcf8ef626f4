"""A table of the things that users choose by name."""

from typing import Any, NoReturn

from tipi.common.errors import TipiError


class Registry[T](dict[str, T]):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def register[Entry: Any](self, entry: Entry) -> Entry:
        """Add `entry` under its `name`. It serves as a class decorator too."""
        self[entry.name] = entry
        return entry

    def __missing__(self, name: str) -> NoReturn:
        raise TipiError(f"there is no {self.kind} {name!r}; choose from {', '.join(sorted(self))}")
