"""A pretrained model that adapts over batches, scored beside its unadapted self."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch

from tipi import Adapter
from tipi.methods import Method
from tipi.models import Pretrained
from tipi.predict import loop
from tipi.predict.batches import Tag
from tipi.predict.rows import Row
from tipi.predict.scores import Scoreboard


class Predictor:
    def __init__(
        self,
        model: Pretrained,
        method: Method,
        *,
        device: torch.device,
        seed: int,
        source_data: Iterable[torch.Tensor] | None = None,
    ) -> None:
        self.adapter, self.names = loop.prepare(
            model, method, device, seed=seed, source_data=source_data
        )
        self._model, self._device = model, device
        self.predicted = 0
        self._scores = Scoreboard()

    def rows(
        self, batches: Iterable[tuple[torch.Tensor, tuple[Tag, ...]]], failed: Callable[[str], None]
    ) -> Iterator[list[Row]]:
        """The rows of each batch. The adapter sees the next only once they have been taken."""
        tagged = ((x, (x, tags)) for x, tags in batches)
        for answer, (x, tags) in loop.run(self.adapter, tagged):
            self._score(x, answer.probabilities, tags)
            rows = []
            for tag, probabilities in zip(tags, answer.probabilities, strict=True):
                if not probabilities.isfinite().all():
                    failed(f"{tag.name}: the model's output is not finite; check its weights")
                    continue
                index = int(probabilities.argmax())
                confidence = round(float(probabilities[index]), 6)
                rows.append(Row(tag.name, index, self.names[index], confidence))
            self.predicted += len(rows)
            yield rows

    def summary(self) -> Iterator[str]:
        yield f"{self.predicted} images"
        yield str(self.adapter.status())
        yield from self._scores.summary(self.names)

    def _score(self, x: torch.Tensor, probabilities: torch.Tensor, tags: tuple[Tag, ...]) -> None:
        if all(tag.truth is None for tag in tags):
            return
        unadapted = loop.probabilities(self._unadapted, x)
        for tag, ours, theirs in zip(tags, probabilities, unadapted, strict=True):
            if tag.truth is not None:
                self._scores.add(
                    tag.truth, _is_right(ours, tag.truth), _is_right(theirs, tag.truth)
                )

    @cached_property
    def _unadapted(self) -> Adapter:
        """A further copy of the model, which only labels call for."""
        return loop.adapt_pretrained(self._model, "source").to(self._device)


def _is_right(probabilities: torch.Tensor, truth: int) -> bool:
    return bool(probabilities.isfinite().all()) and int(probabilities.argmax()) == truth
