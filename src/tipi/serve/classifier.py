"""The served model: from an image file to its input, and from its output to labels."""

import io
from collections.abc import Iterable
from typing import Any

import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.data.dataset import Pixels
from tipi.data.images import decode_image
from tipi.methods import Method
from tipi.models import Pretrained
from tipi.predict import loop
from tipi.serve.limits import Refusal

TOP = 5


class Classifier:
    def __init__(
        self,
        name: str,
        model: Pretrained,
        method: Method,
        device: torch.device,
        bit_depth: int | None = None,
        source_data: Iterable[Tensor] | None = None,
    ) -> None:
        # The origin never learns. Every stream is a fork of it.
        self.origin, self.labels = loop.prepare(model, method, device, source_data=source_data)
        self.name, self.preprocessing, self._bit_depth = name, model.preprocessing, bit_depth
        self.sample = (len(self.preprocessing.mean), *self.preprocessing.size)

    def pixels(self, file: bytes, *, crop: bool) -> Pixels:
        """A batch of one. It is not yet a tensor, as only the model's thread should use torch."""
        least = self.preprocessing.enough
        try:
            pixels = decode_image(
                lambda: io.BytesIO(file), "the request's body", least, bit_depth=self._bit_depth
            )
        except TipiError as error:
            if not isinstance(error.__cause__, UnidentifiedImageError):
                raise
            # curl's -d drops line ends, and without the @ it sends the file's name.
            raise TipiError(f"{error}, and send it as curl --data-binary @FILE does") from error
        return self.preprocessing.fit(pixels, crop=crop)[None]

    def scores(self, output: Any) -> Tensor:
        return self.origin.scores(output).float().cpu()

    def likeliest(self, output: Any) -> list[dict[str, Any]]:
        [row] = self.origin.probabilities(output).float().cpu()
        if not row.isfinite().all():
            raise Refusal(500, "the model's output is not finite; check its weights")
        confidences, indices = row.sort(descending=True, stable=True)
        return [
            {"class_index": index, "label": self.labels[index], "confidence": round(confidence, 6)}
            for index, confidence in zip(indices[:TOP].tolist(), confidences.tolist(), strict=False)
        ]
