"""Real values, read as the means of Gaussians."""

from torch import Tensor

from tipi.common.errors import TipiError
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import TASKS, Divergence, Task, sample_mean


@TASKS.register
class Regression(Task):
    name = "regression"
    has_classes = exclusive = False

    def log_probabilities(self, prediction: Prediction) -> Tensor:
        raise TipiError("a regression model gives no class probabilities; use its own outputs")

    def entropy(self, prediction: Prediction) -> Tensor:
        """A Gaussian's does not depend on its mean."""
        return prediction.scores.new_zeros(len(prediction.scores))

    def max_entropy(self, prediction: Prediction) -> float:
        return 1.0  # any unit will do for an entropy that is always zero

    def divergence(self, kind: Divergence, perturbed: Prediction, clean: Prediction) -> Tensor:
        """The KL between Gaussians of one variance, which is symmetric."""
        target = clean.scores.detach()
        # The variance grows with large outputs, so that the step does not depend on their unit.
        variance = sample_mean(target.square()).clamp_min(1)
        return sample_mean((perturbed.scores - target).square()) / (2 * variance)

    def class_mix(self, prediction: Prediction, *, votes: int = 0) -> Tensor:
        return prediction.scores.new_ones(len(prediction.scores), 1)
