"""SPA (Niu et al., 2025): make two degraded views agree with the prediction on the image itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tipi.common.errors import TipiError
from tipi.core.network import Network
from tipi.core.normalization import pixel_scale
from tipi.core.optimizers import OptimizerState
from tipi.core.statistics import BATCH
from tipi.methods.method import Learner, Need
from tipi.methods.projector import Projector
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction

# The authors' 16-pixel patches at 224 px. Other sizes keep the grid, and scale the patches.
_GRID = 14
# The part of each side of the spectrum that counts as low frequencies.
_BAND = 0.2
# The authors' settings, at batch 64.
_VIT = {"rate": 0.01, "projector_ratio": 5, "mask_ratio": 0.2, "noise_ratio": 0.4}
_RESNET = {"rate": 0.0025, "projector_ratio": 10, "mask_ratio": 0.1, "noise_ratio": 0.1}


@dataclass(frozen=True)
class NoiseMap:
    roots: Tensor
    """For each patch, the square root of the noise's share in it."""
    optimizer: OptimizerState = field(default_factory=OptimizerState)

    def ascended(self, gradient: Tensor, mean_share: float) -> NoiseMap:
        """Move the noise to the patches where it hurts most."""
        direction, state = self.optimizer.direction("sgd", gradient)
        roots = self.roots + direction
        roots = roots * (mean_share / roots.square().mean().clamp_min(1e-12)).sqrt()
        return NoiseMap(roots.clamp(-1, 1), state)


@dataclass(frozen=True)
class SpaState:
    projector: Projector
    noise: NoiseMap


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class Spa(Learner):
    """A setting left as None is the authors' for a ViT, or for any other model their ResNet's."""

    name: ClassVar[str] = "spa"

    rate: NonNegative | None = None
    """The authors give it for batch 64 only. By default it is scaled down for smaller ones."""
    projector_ratio: NonNegative | None = None
    """The projector's rate, as a multiple of `rate`."""
    mask_ratio: NonNegative | None = None
    """The chance that a low frequency is dropped from the first view."""
    noise_ratio: NonNegative | None = None
    """The noise's mean share in the second view."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("mask_ratio", "noise_ratio"):
            if (value := getattr(self, name) or 0) > 1:
                raise TipiError(f"{self.name}'s {name} must be at most 1, not {value}")

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "a linear head", "images"}

    def start(self, network: Network, source: Iterable[Step] | None) -> SpaState:
        projector = Projector.identity(network)
        share = self._setting("noise_ratio", network)
        return SpaState(projector, NoiseMap(projector.weight.new_full((_GRID, _GRID), share**0.5)))

    def learn(self, step: Step[SpaState]) -> Prediction:
        network, noise = step.network, step.state.noise
        with torch.no_grad():
            clean = self.observe(step)
        projector, roots = step.state.projector.learning(), noise.roots.detach().requires_grad_()

        offset, unit = pixel_scale(step.x, network.normalization)
        offset, unit = 2 * offset - 1, 2 * unit  # the views are defined on [-1, 1]
        x = step.x * unit + offset
        chance = self._setting("mask_ratio", network)
        views = drop_low_frequencies(x, chance, step.generator), add_noise(x, roots, step.generator)

        gradients, taught = [], ~step.everything
        with projector.before_head(network):
            for view in views:  # in turn, so that only one graph is held
                degraded = step.run(BATCH, (view - offset) / unit)
                kept = clean.probabilities.amax(1) > degraded.probabilities.amax(1)
                losses = degraded.divergence("forward-kl", clean) * kept
                loss = losses.sum() / kept.sum().clamp_min(1)
                gradients.append(step.gradients(loss, projector.weight, roots))
                taught |= kept
        step.keep(step.everything, taught, otherwise="uncertain")
        of_model, of_projector, of_roots = map(torch.add, *gradients, strict=True)

        rate = self._setting("rate", network) * (min(1, len(x) / 64) if self.rate is None else 1)
        ratio = self._setting("projector_ratio", network)
        self.descend(step, of_model, rate)
        step.update(
            projector=projector.descended(self.optimizer, of_projector, ratio * rate),
            noise=noise.ascended(of_roots, self._setting("noise_ratio", network)),
        )
        return clean

    def _setting(self, name: str, network: Network) -> float:
        given: float | None = getattr(self, name)
        return (_VIT if network.is_transformer else _RESNET)[name] if given is None else given


def drop_low_frequencies(x: Tensor, chance: float, generator: torch.Generator) -> Tensor:
    """Zero each low frequency of each image and channel, with its conjugate, by this chance."""
    size = x.shape[2:]
    rows, columns = (int(_BAND * side / 2) for side in size)
    shape = (*x.shape[:2], 2 * rows + 1, columns + 1)
    kept = torch.rand(shape, generator=generator, device=x.device) >= chance
    # Half of a real image's spectrum gives the rest. Only its first column holds conjugate pairs.
    kept[..., :rows, 0] = kept[..., rows + 1 :, 0].flip(-1)
    spectrum = torch.fft.rfft2(x)
    spectrum[..., torch.arange(-rows, rows + 1, device=x.device), : columns + 1] *= kept
    view: Tensor = torch.fft.irfft2(spectrum, size)
    return view


def add_noise(x: Tensor, roots: Tensor, generator: torch.Generator) -> Tensor:
    """Blend one draw of Gaussian noise into every image, by the square of each patch's root."""
    share = functional.interpolate(roots.square()[None, None], x.shape[2:], mode="nearest-exact")
    noise = torch.randn(x.shape[1:], generator=generator, device=x.device).to(x.dtype)
    return x.lerp(noise, share).clamp(-1, 1)
