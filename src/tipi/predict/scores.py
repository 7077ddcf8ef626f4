"""How the adapted and the unadapted model did on the labelled images."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tipi.common.recall import balanced_accuracy, recall_by_class
from tipi.common.recall_table import recall_table


class Scoreboard:
    def __init__(self) -> None:
        self._labels: list[int] = []
        self._correct: dict[str, list[bool]] = {"adapted": [], "unadapted": []}

    def add(self, label: int, adapted: bool, unadapted: bool) -> None:
        """Record an image's class, and whether each model found it."""
        self._labels.append(label)
        self._correct["adapted"].append(adapted)
        self._correct["unadapted"].append(unadapted)

    def summary(self, names: Sequence[str]) -> Iterator[str]:
        if not self._labels:
            return
        labels, images = np.array(self._labels), Counter(self._labels)
        correct = {model: np.array(each) for model, each in self._correct.items()}
        plain = (f"{each.mean():.1%} {model}" for model, each in correct.items())
        yield f"accuracy {', '.join(plain)}, on {len(labels)} labelled images"
        balanced = (
            f"{balanced_accuracy(labels, each):.1%} {model}" for model, each in correct.items()
        )
        yield f"balanced accuracy {', '.join(balanced)}, over {len(images)} of {len(names)} classes"
        recalls = {model: recall_by_class(labels, each) for model, each in correct.items()}
        yield from recall_table(recalls, images, names)
