"""Labels that are each present or absent, whatever the others are."""

import torch
from torch import Tensor
from torch.nn import functional

from tipi.tasks.outputs import Prediction
from tipi.tasks.task import TASKS, Task


@TASKS.register
class Multilabel(Task):
    name = "multilabel"
    exclusive = False

    def log_probabilities(self, prediction: Prediction) -> Tensor:
        """Of shape (B, 2, labels): each label is a choice between present and absent."""
        logits = prediction.scores
        if prediction.parser.sigmoid:
            logits = logits.logit(torch.finfo(logits.dtype).eps)
        return functional.logsigmoid(torch.stack([logits, -logits], dim=1))

    def label_probabilities(self, prediction: Prediction) -> Tensor:
        return prediction.probabilities[:, 0]

    def _class_weights(self, p: Tensor) -> Tensor:
        """Several labels are the classes. A single one has two: present and absent."""
        return super()._class_weights(p[:, 0] if p.shape[2] > 1 else p)
