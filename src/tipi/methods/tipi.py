"""TIPI: test-time adaptation with transformation invariance (Nguyen et al., 2023)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tipi.core.network import Network
from tipi.core.statistics import BATCH, RUNNING, TRACKED
from tipi.methods.augmentations import augment
from tipi.methods.method import Learner, Need, Presets
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count, NonNegative
from tipi.methods.step import Step
from tipi.methods.transformations import Ball, Finite, Search, TransformationSet
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import Divergence

Function = Callable[[Tensor], Tensor]

# The authors start these presets' search at the centre of the ball, where the gradient is
# rounding noise. The entropy's gradient is a defined direction, and takes as few passes.
_SMALL = {"optimizer": "adam", "perturbation": "entropy", "radius_unit": "pixel"}
_CIFAR = _SMALL | {"rate_per_sample": 0.001 / 200, "batch_statistics_above": 64}


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Tipi(Learner):
    """Minimise Eq. 6, then predict. The defaults are the `imagenet` preset."""

    name: ClassVar[str] = "tipi"
    presets: ClassVar[Presets] = {
        "cifar10": _CIFAR | {"entropy_weight": 0.0},
        "cifar100": _CIFAR | {"entropy_weight": 5.0},
        "digits": _SMALL | {"rate_per_sample": 0.001 / 128},
    }

    rate_per_sample: NonNegative = 0.00025 / 64
    divergence: Divergence = "reverse-kl"
    entropy_weight: NonNegative = 1.0
    transformations: (
        Literal["ball", "augmentations"] | TransformationSet | Function | Sequence[Function]
    ) = "ball"
    radius: NonNegative = 2 / 255
    radius_unit: Literal["input", "pixel"] = "input"
    """That of the tensor the model receives, or of pixels in [0, 1] before `normalization`."""
    perturbation: Literal["fgsm", "entropy", "random"] = "fgsm"
    """Which point of the ball: searched from a random start, up the entropy, or just random."""
    pgd_steps: Count = 1
    separate_statistics: bool = True
    """Keep the perturbed passes out of the running statistics."""
    batch_statistics_above: Count | None = None
    """Batches larger than this are answered with their own statistics, not the running ones."""

    @property
    def needs(self) -> set[Need]:
        if self.transformations == "augmentations":  # they move things about in the image
            return {"images", "class logits"}
        return {"floating-point inputs"} if self.transformations == "ball" else set()

    def answers_by_batch(self, network: Network) -> bool:
        return False  # the running statistics are its result, though large batches pass them by

    def predict(self, step: Step) -> Prediction:
        large = len(step.x) > (self.batch_statistics_above or len(step.x))
        return step.run(TRACKED if large else RUNNING)

    def adapt(self, step: Step) -> Prediction:
        super().adapt(step)
        with torch.no_grad():
            return self.predict(step)

    def learn(self, step: Step) -> Prediction:
        uphill = (
            self.transformations == "ball"
            and self.perturbation == "entropy"
            and step.task.has_classes
        )
        x = step.x.detach().requires_grad_(uphill)
        clean = self.observe(step, x)
        weights = self.weigh(step, clean)
        if not weights.any():
            return clean

        def invariance(transformed: Tensor) -> Tensor:
            perturbed = step.run(BATCH if self.separate_statistics else TRACKED, transformed)
            return perturbed.divergence(self.divergence, clean)

        # The entropy goes first, which frees the clean pass before the perturbed ones begin.
        gradient = self.anchor(step)
        if uphill or self.entropy_weight:
            sharpen, *slope = step.gradients(weights @ clean.entropy(), *[x] * uphill)
            gradient = gradient + self.entropy_weight * sharpen
        if uphill:
            worst = step.x + self._radius(step) * slope[0].sign()
        else:
            worst = self._set(step).worst(Search(step.x, invariance, step.generator)).detach()
        gradient = gradient + step.gradient(weights @ invariance(worst))
        self.descend(step, gradient, self.rate_per_sample * len(x))
        return clean

    def weigh(self, step: Step, clean: Prediction) -> Tensor:
        """Each sample's part in the loss."""
        return clean.scores.new_full((len(step.x),), 1 / len(step.x))

    def anchor(self, step: Step) -> Tensor | float:
        """The gradient of a penalty on leaving the source weights."""
        return 0.0

    def _radius(self, step: Step) -> float | Tensor:
        normalization = step.network.normalization
        if self.radius_unit == "pixel" and normalization:
            return self.radius / normalization.like(step.x)[1]
        return self.radius

    def _set(self, step: Step) -> TransformationSet:
        chosen = self.transformations
        if isinstance(chosen, TransformationSet):
            return chosen
        if not isinstance(chosen, str):
            return Finite([chosen] if callable(chosen) else chosen)
        if chosen == "augmentations":
            return Finite([lambda x: augment(x, step.network.normalization, step.generator)])
        return Ball(self._radius(step), 0 if self.perturbation == "random" else self.pgd_steps)
