"""The input of the model's linear head, for the methods that correct the logits from it."""

import torch
from torch import Tensor

from tipi.common.errors import TipiError
from tipi.methods.method import Method
from tipi.methods.step import Step
from tipi.tasks.outputs import Prediction


def observe_features(method: Method, step: Step) -> tuple[Tensor, Prediction]:
    """The pass on the unchanged batch, with its features of shape (B, D)."""
    head = step.network.head
    calls: list[tuple[Tensor, Tensor]] = []
    with head.register_forward_hook(lambda _, args, logits: calls.append((args[0], logits))):
        prediction = method.observe(step)
    scores = prediction.scores
    if not (calls and torch.equal(calls[-1][1].nan_to_num(), scores.nan_to_num())):
        raise TipiError(
            f"{method.name} needs a linear head, but the logits do not come straight from the "
            "model's last linear layer; choose another method"
        )
    return calls[-1][0], prediction
