"""ZeroSiam (arXiv:2509.23183): entropy minimisation through a projector, which stops collapse."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tipi.core.network import Network
from tipi.core.statistics import BATCH
from tipi.methods.method import Learner, Need
from tipi.methods.projector import Projector
from tipi.methods.registry import METHODS
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step
from tipi.tasks.outputs import OutputParser, Prediction


@METHODS.register
@dataclass(frozen=True, kw_only=True)
class ZeroSiam(Learner):
    name: ClassVar[str] = "zerosiam"

    rate: NonNegative | None = None
    """By default the authors' rule, which follows the architecture and the batch size."""
    projector_ratio: NonNegative | None = None
    """The projector's rate, as a multiple of `rate`. By default the authors' for the model."""

    @property
    def needs(self) -> set[Need]:
        return {"class logits", "a linear head"}

    def start(self, network: Network, source: Iterable[Step] | None) -> Projector:
        return Projector.identity(network)

    def learn(self, step: Step[Projector]) -> Prediction:
        projector = step.state.learning()
        plain, projected = self._branches(step, projector)
        loss = (
            projected.entropy()
            + projected.divergence("forward-kl", plain)
            + projected.divergence("reverse-kl", plain)
        )
        of_model, of_projector = step.gradients(loss.mean(), projector.weight)

        rate, ratio = _authors_rates(step.network, len(step.x))
        rate = rate if self.rate is None else self.rate
        ratio = ratio if self.projector_ratio is None else self.projector_ratio
        self.descend(step, of_model, rate)
        step.state = projector.descended(self.optimizer, of_projector, ratio * rate)
        return plain

    def _branches(self, step: Step, projector: Projector) -> tuple[Prediction, Prediction]:
        """The predictions without and with the projector. One pass gives both, as a rule."""
        head = step.network.head
        calls: list[tuple[Tensor, Tensor]] = []
        with head.register_forward_hook(lambda _, args, z: calls.append((args[0], z.clone()))):
            plain = self.observe(step)
        if calls and torch.equal(calls[-1][1].to(plain.scores), plain.scores):
            logits = head(projector.project(calls[-1][0].to(projector.weight)))
            return plain, Prediction(logits, logits, OutputParser(step.task))
        with projector.before_head(step.network):  # the model does more after its head
            return plain, step.run(BATCH)


def _authors_rates(network: Network, samples: int) -> tuple[float, float]:
    """The rate and the projector's ratio of ViT-B, or else of ResNet-50 with GroupNorm."""
    samples = max(samples, 2)  # doubled for a lone sample
    if network.is_transformer:
        return 0.005 * samples / 64, 1
    return 0.0025 * min(1, samples / 32), 10
