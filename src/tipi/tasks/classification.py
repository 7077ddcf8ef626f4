"""One class for each sample."""

from typing import ClassVar

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.tasks.outputs import Prediction
from tipi.tasks.task import TASKS, Task


@TASKS.register
class Classification(Task):
    name = "classification"
    one_class_per_sample: ClassVar[bool] = True

    def log_probabilities(self, prediction: Prediction) -> Tensor:
        scores, sigmoid = prediction.scores, prediction.parser.sigmoid
        if scores.shape[1] == 1 or sigmoid:
            raise TipiError(
                f"the model {'ends in a sigmoid' if sigmoid else 'has one output'}, which a "
                "softmax would misread; pass task='multilabel' or task='regression'"
            )
        if prediction.form == "probabilities":
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        # The floor keeps p·log p at zero for a class that is masked with -inf.
        return scores.log_softmax(1).clamp_min(-1e4)
