"""The seam between the adapter and a method."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.core.layers import QUANTIZED, is_quantized
from tipi.core.network import Network
from tipi.core.optimizers import Optimizer
from tipi.core.statistics import RUNNING, TRACKED, Statistics
from tipi.methods.settings import Count, check_settings
from tipi.methods.step import Step
from tipi.tasks.outputs import OutputParser, Prediction

PRESETS = ("cifar10", "cifar100", "imagenet", "digits", "visda17")
SMALL_IMAGES = ("cifar10", "cifar100", "digits")
Presets = Mapping[str, Mapping[str, Any]]

Need = Literal[
    "probabilities",  # any task but regression
    "class logits",  # of shape (B, C)
    "raw logits",  # not yet through a softmax
    "a linear head",
    "BatchNorm statistics",
    "images",
    "floating-point inputs",
]


@dataclass(frozen=True, kw_only=True)
class Method:
    """The settings of a method, and its rule. Its state belongs to the adapter."""

    name: ClassVar[str] = "custom"
    """Saved states carry it. A subclass that gives none is named `module:Class`."""
    presets: ClassVar[Presets] = {}
    takes_source_data: ClassVar[bool] = False
    prefers_bfloat16: ClassVar[bool] = False
    """Whether, unless the user says, it takes its gradients in bfloat16 where that is faster."""
    filters_input: ClassVar[bool] = False
    """Whether an update may change `input_filter` alone, and none of the model's tensors."""
    revision: ClassVar[int] = 1
    """Raise it when the state changes its meaning. A saved one of another revision is not used."""
    survives_failures: ClassVar[bool] = False
    """Whether a call is still answered when the model fails while the method learns from it."""

    reset_every: Count | None = None
    """Return to the source model after this many batches, as RDumb does."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            module = cls.__module__
            if module == "__main__":  # by the name that another program would import it under
                module = Path(getattr(sys.modules[module], "__file__", module)).stem
            cls.name = f"{module}:{cls.__name__}"
        if "predict" in vars(cls) and not vars(cls).keys() & {"export", "answers_by_batch"}:
            cls.export = Method._refuse_export  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def needs(self) -> set[Need]:
        return set()

    @property
    def learns(self) -> str | Sequence[str]:
        """Which parameters learn."""
        return ()

    @property
    def statistics(self) -> Statistics:
        """Those of the pass on the unchanged batch."""
        return RUNNING

    def start(self, network: Network, source: Iterable[Step] | None) -> Any:
        """The state of a fresh adapter: a frozen dataclass, or a dictionary of tensors."""
        return {}

    def predict(self, step: Step) -> Prediction:
        return self.observe(step)

    def adapt(self, step: Step) -> Prediction:
        """Learn from the batch, and answer for it."""
        with torch.no_grad():
            return self.predict(step)

    def report(self, state: Any) -> dict[str, Any]:
        """The fields of the status that only this method can fill."""
        return {}

    def input_filter(self, state: Any) -> Tensor | None:
        """The numbers of the `methods.input_filter` that `predict` applies, if it applies one."""
        return None

    def answers_by_batch(self, network: Network) -> bool:
        """Whether `predict` answers a sample differently according to the rest of its batch."""
        return network.state.has_statistics and self.statistics.share > 0

    def export(self, model: nn.Module, state: Any) -> None:
        """Write into `model` whatever else `predict` does to a lone sample, or refuse to."""

    def observe(self, step: Step, x: Tensor | None = None) -> Prediction:
        """The pass on the unchanged batch."""
        prediction = step.run(self.statistics, x)
        if "class logits" in self.needs and prediction.log_probabilities.ndim != 2:
            shape = tuple(prediction.scores.shape)
            raise self._refusal([f"class logits of shape (B, C), but the model returns {shape}"])
        if "raw logits" in self.needs and prediction.form != "logits":
            raise self._refusal([f"raw logits, but the model returns {prediction.form}"])
        return prediction

    def check(self, network: Network, parser: OutputParser, *, has_source_data: bool) -> None:
        """Refuse a model or a task that this method cannot serve."""
        if has_source_data and not self.takes_source_data:
            raise TipiError(
                f"{self.name} does not use source_data; leave it out, or use tipi-stream or eata"
            )
        task, state = parser.task, network.state
        lacking: dict[Need, str | bool] = {
            "probabilities": not task.has_classes and f"the task is {task.name}",
            "class logits": not task.one_class_per_sample and f"the task is {task.name}",
            "a linear head": not parser.linear and "the model has none",
            "BatchNorm statistics": not state.has_statistics and "the model has none",
        }
        unmet = [
            f"{need}, but {why}" for need, why in lacking.items() if why and need in self.needs
        ]
        idle = self.learns and not (state.learning or state.has_statistics)
        if (unmet or idle) and any(map(is_quantized, network.modules())):
            raise self._nothing_to_adapt(QUANTIZED)
        if unmet:
            raise self._refusal(unmet)
        if idle:
            raise self._nothing_to_adapt(
                "the model has no norm layer with parameters or statistics; pass "
                "parameters='features' (--option parameters=features), or a list of parameter names"
            )

    def check_gradient(self, network: Network, no_gradient: str) -> None:
        """Refuse a model that cannot take a gradient, unless its statistics can still adapt."""
        if no_gradient and not network.state.has_statistics:
            raise self._nothing_to_adapt(f"there are no BatchNorm statistics, and {no_gradient}")

    def admit(self, step: Step) -> Step:
        """Refuse an input that this method cannot serve."""
        x = step.x
        if self.needs & {"images", "floating-point inputs"} and not x.is_floating_point():
            raise self._refusal([f"floating-point inputs, but this one is {x.dtype}"])
        if "images" in self.needs and x.ndim != 4:
            raise self._refusal(
                [f"images of shape (B, C, H, W), but the input is {tuple(x.shape)}"]
            )
        return step

    def _refuse_export(self, model: nn.Module, state: Any) -> None:
        raise TipiError(
            f"{self.name} has its own predict, which an export would not match; "
            "define export(model, state) too"
        )

    def _nothing_to_adapt(self, cause: str) -> TipiError:
        return TipiError(f"{self.name} has nothing to adapt: {cause}")

    def _refusal(self, needs: list[str]) -> TipiError:
        return TipiError(f"{self.name} needs {'; and '.join(needs)}; choose another method")


@dataclass(frozen=True, kw_only=True)
class Learner(Method):
    """A method that takes gradient steps, under the statistics of the batch."""

    optimizer: Optimizer = "sgd"
    parameters: str | Sequence[str] = "norm"
    """"norm", "shallow-norm", "features" (all but the head), or glob patterns over names."""
    steps: Count = 1
    """How many times each batch is learned from."""

    @property
    def learns(self) -> str | Sequence[str]:
        return self.parameters

    @property
    def statistics(self) -> Statistics:
        return TRACKED

    def learn(self, step: Step) -> Prediction:
        """Take one step, and return the prediction that was made before it."""
        raise NotImplementedError

    def adapt(self, step: Step) -> Prediction:
        if not step.differentiable:
            return self.observe(step)
        for _ in range(self.steps):
            step.skipped.clear()
            prediction = self.learn(step)
        return prediction

    def descend(self, step: Step, gradient: Tensor, rate: float) -> None:
        direction, step.optimizer = step.optimizer.direction(self.optimizer, gradient)
        before = step.network.state.weights()
        step.network.state.assign(after := before - rate * direction)
        step.updates += not after.equal(before)


def on_small_images(**settings: Any) -> Presets:
    """Presets for a method whose defaults are its ImageNet settings."""
    return dict.fromkeys(SMALL_IMAGES, settings)


def in_the_paper(presets: Presets, **settings: Any) -> Presets:
    """Add `settings` to every preset that does not give them itself."""
    return {name: {**settings, **presets.get(name, {})} for name in PRESETS}
