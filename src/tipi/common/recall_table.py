"""Each class's recall as lines for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

_ALL_UP_TO = 20
_WORST = 10
_NAME_LENGTH = 38


def recall_table(
    columns: Mapping[str, Mapping[int, float]],
    images: Mapping[int, int],
    names: Sequence[str] | None,
) -> Iterator[str]:
    """A column of recalls under each heading, sorted by the first. `images` counts each class."""
    first = next(iter(columns.values()))
    order = sorted(first, key=lambda label: (first[label], -images[label]))
    shown = len(order) if len(order) <= _ALL_UP_TO else _WORST
    yield "recall by class, worst first:"
    yield _line([*columns, "images", "class"], "")
    for label in order[:shown]:
        recalls = (f"{column[label]:.1%}" for column in columns.values())
        name = names[label] if names and names[label] != str(label) else ""
        yield _line([*recalls, str(images[label]), str(label)], name)
    if others := order[shown:]:
        low, high = first[others[0]], first[others[-1]]
        yield f"  and {len(others)} other classes, from {low:.1%} to {high:.1%}"


def _line(cells: Sequence[str], name: str) -> str:
    """The name comes last and on one line, so that no text in it can move the numbers."""
    name = " ".join(name.split())
    if len(name) > _NAME_LENGTH:
        name = f"{name[: _NAME_LENGTH - 3]}..."
    return f"{' '.join(f'{cell:>9}' for cell in cells)}  {name}".rstrip()
