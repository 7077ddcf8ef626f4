"""UnMix-TNS (Tomar et al., 2024): normalise each sample with a mixture of statistics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.core.network import Network
from tipi.core.statistics import Statistics, pooled, sample_moments
from tipi.methods.method import Method, Need, Presets, on_small_images
from tipi.methods.registry import METHODS
from tipi.methods.settings import Count
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction

_TEMPERATURE = 0.07
_SPREAD = 0.5  # the share of the source variance that starts as the gaps between the components


@dataclass(frozen=True)
class Mixture:
    """Each has a row for each component, and the channels of all layers side by side."""

    means: Tensor
    variances: Tensor


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class UnmixTns(Method):
    name: ClassVar[str] = "unmix-tns"
    presets: ClassVar[Presets] = on_small_images(reference_batch=64)

    components: Count = 16
    reference_batch: Count = 16
    """A batch of this size has a momentum of 0.1. Any other forgets as much for each sample."""

    @property
    def needs(self) -> set[Need]:
        return {"BatchNorm statistics"}

    def start(self, network: Network, source: Iterable[Step] | None) -> Mixture:
        """No components yet: the first batch draws them, from the adapter's seed."""
        return Mixture(*network.state.moments()[:, :0])

    def predict(self, step: Step[Mixture]) -> Prediction:
        return _run(step, momentum=0.0) if len(step.state.means) else self.observe(step)

    @torch.no_grad()
    def adapt(self, step: Step[Mixture]) -> Prediction:
        old = step.state if len(step.state.means) else self._draw(step)
        step.state = Mixture(old.means.clone(), old.variances.clone())  # for the pass to move
        prediction = _run(step, momentum=1 - 0.9 ** (len(step.x) / self.reference_batch))
        step.updates += not step.state.means.equal(old.means)
        return prediction

    def export(self, model: nn.Module, state: Mixture) -> None:
        raise TipiError(
            f"{self.name} normalises each sample with statistics of its own, which cannot be "
            "written as weights; deploy the adapter itself"
        )

    def _draw(self, step: Step) -> Mixture:
        """Components whose mixture has, in expectation, the source's mean and variance."""
        count = self.components
        means, variances = step.network.state.moments()[:, None].repeat(1, count, 1)
        if count == 1:
            return Mixture(means, variances)
        noise = torch.empty_like(means).normal_(generator=step.generator)
        deviations = math.sqrt(_SPREAD * count / (count - 1)) * variances.sqrt()
        return Mixture(means + deviations * noise, (1 - _SPREAD) * variances)


def _run(step: Step[Mixture], *, momentum: float) -> Prediction:
    layers = step.network.state.statistics_layers
    widths = [len(layer.running_mean) for layer in layers]
    parts = zip(
        step.state.means.split(widths, 1), step.state.variances.split(widths, 1), strict=True
    )
    mixtures = dict(zip(layers, parts, strict=True))

    def moments(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.ndim == 2:  # a vector has no statistics of its own, and keeps the source's
            return layer.running_mean, layer.running_var
        (means, variances), (mean, variance) = mixtures[layer], sample_moments(x)
        cosines = functional.normalize(means) @ functional.normalize(mean).T
        shares = (cosines / _TEMPERATURE).softmax(0)[..., None]
        # Each component, blended with each sample: (components, B, channels).
        blends = means[:, None].lerp(mean, shares), variances[:, None].lerp(variance, shares)
        if momentum:
            means.lerp_(blends[0].mean(1), momentum)
            variances.lerp_(blends[1].mean(1), momentum)
        return pooled(*blends)

    return step.run(Statistics(share=0.0, per_sample=moments))
