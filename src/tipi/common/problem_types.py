"""A model's task, to and from the `problem_type` in a transformers configuration."""

from typing import Literal

from torch import nn

ModelTask = Literal["classification", "multilabel", "regression"]

_PROBLEM_TYPES: dict[ModelTask, str] = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_TASKS: dict[str | None, ModelTask] = {kind: task for task, kind in _PROBLEM_TYPES.items()}


def infer_task(outputs: int | None, problem_type: str | None = None) -> ModelTask:
    """The task by the rule of transformers' image-classification pipeline."""
    task = _TASKS.get(problem_type, "classification")
    # The softmax of a single output is always 1.
    return "multilabel" if task == "classification" and outputs == 1 else task


def declared_task(module: nn.Module) -> ModelTask:
    return infer_task(None, getattr(getattr(module, "config", None), "problem_type", None))


def declare_task(module: nn.Module, task: ModelTask) -> None:
    """Record the task where pipelines and `tipi.adapt` look for it, if the module has the place."""
    config = getattr(module, "config", None)
    if config is not None and hasattr(config, "problem_type"):
        config.problem_type = _PROBLEM_TYPES[task]
