"""A model's task, to and from the `problem_type` in a transformers configuration."""

from torch import nn

from tipi.models.pretrained import ModelTask
from tipi.tasks import TASKS, Multilabel, Regression


def infer_task(outputs: int | None, problem_type: str | None = None) -> ModelTask:
    """The task by the rule of transformers' image-classification pipeline."""
    if problem_type == Regression.problem_type:
        return "regression"
    # The softmax of a single output is always 1.
    if problem_type == Multilabel.problem_type or outputs == 1:
        return "multilabel"
    return "classification"


def declare_task(module: nn.Module, task: str) -> None:
    """Record the task where pipelines and `tipi.adapt` look for it, if the module has the place."""
    config = getattr(module, "config", None)
    if config is not None and hasattr(config, "problem_type"):
        config.problem_type = TASKS[task].problem_type
