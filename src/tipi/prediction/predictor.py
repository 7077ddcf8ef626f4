"""A pretrained model that adapts over batches, scored beside its unadapted self."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

import tipi
from tipi import loop
from tipi.errors import TipiError
from tipi.methods import Method
from tipi.models import Pretrained
from tipi.prediction.batches import Tag
from tipi.prediction.rows import Row


class Predictor:
    def __init__(
        self, model: Pretrained, method: Method, *, device: torch.device, seed: int
    ) -> None:
        preprocessing = model.preprocessing
        normalization = (preprocessing.mean, preprocessing.std)
        self.adapter = tipi.adapt(model.module, method, seed=seed, normalization=normalization)
        self.adapter.to(device)
        self._unadapted = tipi.adapt(model.module, "source").to(device)
        blank = preprocessing.tensor(np.zeros((1, *preprocessing.size, 3), np.uint8))
        classes = self._unadapted_probabilities(blank).shape[1]
        self.names = model.labels or tuple(map(str, range(classes)))
        if len(self.names) != classes:
            raise TipiError(
                f"the model has {classes} outputs but {len(self.names)} label names; "
                "give it one name per class"
            )
        self.predicted = self.labelled = self.right = self.right_unadapted = 0

    def rows(
        self, batches: Iterable[tuple[torch.Tensor, tuple[Tag, ...]]], failed: Callable[[str], None]
    ) -> Iterator[Row]:
        tagged = ((x, (x, tags)) for x, tags in batches)
        for answer, (x, tags) in loop.run(self.adapter, tagged):
            self._score(x, answer.probabilities, tags)
            for tag, probabilities in zip(tags, answer.probabilities, strict=True):
                if not probabilities.isfinite().all():
                    failed(f"{tag.name}: the model's output is not finite; check its weights")
                    continue
                index = int(probabilities.argmax())
                self.predicted += 1
                yield Row(tag.name, index, self.names[index], round(float(probabilities[index]), 6))

    def summary(self) -> Iterator[str]:
        status = self.adapter.status()
        facts = [f"{self.predicted} images", f"{status.updates} updates"]
        if status.drift is not None:
            facts.append(f"drift {status.drift:.2f}")
        facts += [f"{count} not learned from ({why})" for why, count in status.skipped.items()]
        yield ", ".join(facts)
        if self.labelled:
            yield (
                f"accuracy {self.right / self.labelled:.1%} adapted, "
                f"{self.right_unadapted / self.labelled:.1%} unadapted, "
                f"on {self.labelled} labelled images"
            )

    def _score(self, x: torch.Tensor, probabilities: torch.Tensor, tags: tuple[Tag, ...]) -> None:
        if all(tag.truth is None for tag in tags):
            return
        unadapted = self._unadapted_probabilities(x)
        for tag, ours, theirs in zip(tags, probabilities, unadapted, strict=True):
            if tag.truth is not None:
                self.labelled += 1
                self.right += _is_right(ours, tag.truth)
                self.right_unadapted += _is_right(theirs, tag.truth)

    def _unadapted_probabilities(self, x: torch.Tensor) -> torch.Tensor:
        [(answer, _)] = loop.run(self._unadapted, [(x, None)])
        return answer.probabilities


def _is_right(probabilities: torch.Tensor, truth: int) -> bool:
    return bool(probabilities.isfinite().all()) and int(probabilities.argmax()) == truth
