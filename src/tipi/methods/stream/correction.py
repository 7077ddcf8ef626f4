"""Learning from a drifted window: steps on the input filter, then a move of the statistics."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tipi.core.optimizers import OptimizerState
from tipi.core.state import MovingAverage
from tipi.core.statistics import RUNNING
from tipi.methods import input_filter
from tipi.methods.step import Step
from tipi.methods.stream.alignment import align, shares
from tipi.methods.stream.drift import allowance
from tipi.methods.stream.moments import NormLayers
from tipi.methods.stream.settings import StreamOptions
from tipi.methods.stream.summary import SourceSummary
from tipi.tasks.outputs import Prediction

_ADAM_WEIGHTS = 0.3, 0.01  # betas of 0.7 and 0.99, since the filter must settle in a few steps
_STEP_SAMPLES = 8
_STEP_VALUES = _STEP_SAMPLES * 3 * 224 * 224  # larger inputs go fewer at a time, to bound memory


@dataclass(frozen=True, kw_only=True)
class Correction:
    """What has been learned since the stream was found to have drifted."""

    samples: int = 0
    filter: Tensor = field(default_factory=partial(torch.zeros, 0))
    """At full strength. Empty unless the input is images."""
    optimizer: OptimizerState = field(default_factory=OptimizerState)
    mix: MovingAverage = field(default_factory=MovingAverage)
    """Of the answers before and after the statistics moved. Alone, the latter would run away."""
    moments: MovingAverage = field(default_factory=MovingAverage)
    """Each layer's, once the filter and the layers before it have corrected what they can."""


@dataclass(kw_only=True)
class Update:
    """One window's work on `correction`, and on the model's tensors."""

    options: StreamOptions
    layers: NormLayers
    summary: SourceSummary
    drift: float
    concentration: float
    strength: float
    correction: Correction

    def learn(self, window: Step, mix: Tensor) -> Correction:
        """`mix` is the probe's, which serves until the correction has one of its own."""
        model, samples = window.network.state, len(window.x)
        filters = self.options.filter_rate and input_filter.is_images(window.x)
        if filters and window.differentiable and not self.correction.filter.numel():
            self._set(filter=input_filter.identity(window.x), optimizer=OptimizerState())
        if model.has_statistics:
            model.restore(window.origin)
        if window.differentiable and (filters or not model.has_statistics):
            mixes = [len(part.x) * self._descend(part, mix) for part in in_parts(window)]
            mix = torch.stack(mixes).sum(0) / samples

        now, weight = self.correction, self.options.weight(samples, self.correction.samples)
        if model.has_statistics:
            self._set(mix=now.mix.add(mix, weight / 2))
            for part in in_parts(window, gradient=False):
                self._move_statistics(part)
        else:
            self._set(mix=now.mix.add(mix, weight), samples=now.samples + samples)
        return self.correction

    def _descend(self, step: Step, mix: Tensor) -> Tensor:
        """Take one step of Adam, and return the mix of the answers before it."""
        options, now, model = self.options, self.correction, step.network.state
        answers, gradient = self._gradient(step, now.mix.value if now.mix.count else mix)
        mean, size, optimizer = now.optimizer.adam(gradient.nan_to_num(0, 0, 0), *_ADAM_WEIGHTS)
        # The more is wrong, the larger the step. Without statistics, only the entropy shows that.
        unsure = answers.entropy().detach().mean() / answers.max_entropy()
        direction = mean / size * (min(1, self.drift) if model.has_statistics else unsure)
        own, weights = direction.tensor_split([len(now.filter)])
        if not model.has_statistics:
            source = model.vector([step.origin[name] for name in model.learning_names])
            model.assign((model.weights() - options.rate * weights).lerp(source, options.pull))
        decay = max(options.window / options.horizon, options.horizon / 2 / max(1, now.samples))
        change = min(1, decay) * (options.filter_rate * own + options.pull * now.filter)
        self._set(filter=input_filter.constrained(now.filter - change), optimizer=optimizer)
        return votes(answers)

    def _gradient(self, step: Step, mix: Tensor) -> tuple[Prediction, Tensor]:
        """The answers, and the gradient for the filter and then for any weights that learn."""
        options, numbers = self.options, self.correction.filter.clone().requires_grad_()
        perturbs = options.invariance_weight > 0 and step.x.is_floating_point()
        x = step.x.detach().requires_grad_(perturbs)
        with self.layers.measuring() as moments:  # a checkpointed model repeats its pass inside
            answers = with_filter(_with_input(step, x), numbers).run(RUNNING)
            loss = self._loss(step, answers, moments(), mix)
            weights, own, *slope = step.gradients(loss, numbers, *[x] * perturbs)
        if perturbs:
            x = step.x + options.radius * step.x.std() * slope[0].sign()
            perturbed = with_filter(_with_input(step, x), numbers).run(RUNNING)
            loss = options.invariance_weight * perturbed.divergence("reverse-kl", answers).mean()
            weights, own = map(
                torch.add, (weights, own), step.gradients(loss, numbers), strict=True
            )
        return answers, own if step.network.state.has_statistics else torch.cat([own, weights])

    def _loss(self, step: Step, answers: Prediction, moments: Tensor, mix: Tensor) -> Tensor:
        options, layers = self.options, self.layers
        entropy = options.entropy_weight * answers.entropy().mean()
        if not step.network.state.has_statistics:
            # With no moments to hold to, the answers could collapse onto one class.
            return entropy + answers.class_mix().mean(0) @ (mix + options.diversity_floor).log()
        target = self.summary.target(layers, mix)
        allowed = allowance(
            options, layers.between_samples(moments.detach(), target), self.concentration
        )
        mismatch = (layers.squared_distances(moments, target) + allowed + 1e-8).log().mean()
        # A few classes have moments of their own, so there the answers must help to guide.
        return mismatch + min(1, self.concentration / options.concentration_limit) * entropy

    def _move_statistics(self, step: Step) -> None:
        options, layers, now = self.options, self.layers, self.correction
        weight = options.weight(len(step.x), now.samples)
        narrowness = self.concentration * self.summary.unexplained(now.mix.value)
        prediction, moments = align(
            with_filter(step, self.strength * now.filter),
            options,
            layers,
            self.summary.target(layers, now.mix.value),
            shares(options, len(layers.widths), narrowness),
            strength=self.strength,
            earlier=now.moments,
            weight=weight,
        )
        self._set(
            samples=now.samples + len(step.x),
            moments=now.moments.add(moments, weight),
            mix=now.mix.add(votes(prediction), weight / 2),
        )

    def _set(self, **fields: Any) -> None:
        self.correction = replace(self.correction, **fields)


def in_parts(window: Step, *, gradient: bool = True) -> list[Step]:
    """A window in parts that are small enough for a gradient step, or twice that without one."""
    size = max(1, min(_STEP_SAMPLES, _STEP_VALUES // window.x[0].numel())) * (1 if gradient else 2)
    return [window.rows(slice(start, start + size)) for start in range(0, len(window.x), size)]


def with_filter(step: Step, numbers: Tensor) -> Step:
    if not numbers.numel():
        return step
    arguments = input_filter.filtered(step.inputs.arguments, numbers)
    return replace(step, inputs=replace(step.inputs, arguments=arguments))


def votes(prediction: Prediction) -> Tensor:
    return prediction.class_mix(votes=1).detach().mean(0)


def _with_input(step: Step, x: Tensor) -> Step:
    return replace(step, inputs=step.inputs.with_rows(x))
