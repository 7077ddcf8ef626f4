"""Trying a scratch copy of the model on a few samples, the first time that it gets a kind of call.

That shows where the batch is, whether the scores end in a sigmoid, and whether a gradient can be
taken. Forks share what is found.
"""

import warnings
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.trees import KeyPath, children, nodes, tensors_in
from tipi.core import rows
from tipi.core.failures import model_failures, run_model
from tipi.core.fidelity import check_copy
from tipi.core.inputs import ModelInputs, Signature
from tipi.core.layers import QUANTIZED, is_quantized, lacks_statistics
from tipi.core.network import Network
from tipi.core.rows import Arguments, Layout
from tipi.core.statistics import RUNNING
from tipi.tasks.outputs import OutputParser

_MOST_GUESSES = 16
_TOLERANCE = 0.01  # of the largest score; a GPU's kernels round differently at each batch size
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute", "Transpose")
_PASSES_ON = (*_RESHAPES, "Clone", "ToCopy", "Upsample")


class Probe:
    def __init__(self, parser: OutputParser, *, learns: bool, unchecked: nn.Module | None) -> None:
        self.parser, self._learns = parser, learns
        self._unchecked = unchecked
        """The user's model, until the first call has shown that a copy answers as it does."""
        self._known: dict[Any, Signature] = {}
        self.latest = Signature(Layout(()), parser)

    def inputs(self, network: Network, arguments: Arguments) -> ModelInputs:
        guesses = rows.guesses(arguments)
        keys = {guess[0]: self._key(arguments, guess) for guess in reversed(guesses)}
        if not (signature := next(filter(None, map(self._known.get, keys.values())), None)):
            signature = self._study(network, arguments, guesses)
            self._known[keys[signature.layout.inputs[0]]] = signature
        self.latest = signature
        return ModelInputs(arguments, signature)

    def _key(self, arguments: Arguments, guess: tuple[KeyPath, ...]) -> Any:
        """Calls are of one kind if they differ only in their sizes and values."""
        main = dict(nodes(arguments))[guess[0]]
        named = children(arguments[0]) | arguments[1]
        flags = frozenset((name, value is True) for name, value in named.items())
        # Fewer than three samples must be repeated to try a guess, and then show less.
        return guess, flags, type(main), tensors_in(main)[0].ndim, min(len(main), 3)

    def _study(
        self, network: Network, arguments: Arguments, guesses: list[tuple[KeyPath, ...]]
    ) -> Signature:
        found = []
        with torch.no_grad():
            if (model := self._unchecked) is not None:
                check_copy(model, self._guessed(arguments, guesses[0]).finite())
                self._unchecked = None
            for guess in islice(rows.narrower(guesses), _MOST_GUESSES):
                with model_failures():
                    found.append(self._try(network.fork(), self._guessed(arguments, guess)))
                if found and found[-1][0] == (True, True):
                    break
            if found:
                _, sample = max(found, key=lambda trial: trial[0])
            else:  # the model takes no other batch size, or the call is wrong, and fails here too
                sample = self._guessed(arguments, guesses[0]).finite()
                outputs = rows.leading_rows(sample.apply(network.fork().model), len(sample))
                sample = replace(
                    sample, signature=Signature(Layout(guesses[0], outputs), self.parser)
                )
        signature = self._differentiate(network.fork(), sample)
        known = [each.no_gradient for each in self._known.values()]
        if network.state.has_statistics and signature.no_gradient not in ("", *known):
            warnings.warn(f"only the statistics adapt: {signature.no_gradient}", stacklevel=1)
        return signature

    def _guessed(self, arguments: Arguments, guess: tuple[KeyPath, ...]) -> ModelInputs:
        return ModelInputs(arguments, Signature(Layout(guess), self.parser))

    def _try(self, scratch: Network, inputs: ModelInputs) -> tuple[tuple[bool, bool], ModelInputs]:
        """Whether a guess gives the scores rows, and each its own; and a small call with it."""
        pair = inputs.finite([1, 0])
        two, three = pair.apply(scratch.model), inputs.finite([0, 1, 2]).apply(scratch.model)
        parts = rows.output_rows(two, three)
        outputs = {path: axis for path, axis in parts.items() if axis}
        axis: int | None
        try:
            few, more = self.parser.find(two), self.parser.find(three)
        except TipiError:  # a method that only moves statistics need not find the scores
            axis, rank = 0, (bool(outputs), bool(outputs))
        else:
            axis = rows.batch_axis(few, more)
            rank = (
                axis is not None,
                axis is not None and _agree(few.flip(axis), more.narrow(axis, 0, 2)),
            )
        mixes = any(map(lacks_statistics, scratch.model.modules()))
        layout = Layout(inputs.layout.inputs, outputs, all(rank) and parts == outputs and not mixes)
        sample = replace(pair, signature=Signature(layout, replace(self.parser, batch_axis=axis)))
        return rank, sample.select(slice(1)) if layout.separable else sample

    def _differentiate(self, scratch: Network, sample: ModelInputs) -> Signature:
        """Complete a signature with what only a pass that keeps its graph can show."""
        signature, learning = sample.signature, scratch.state.learning
        x = sample.x.detach()
        wanted = [*learning, x] if self._learns and x.is_floating_point() else learning
        for tensor in (*wanted, *(scratch.head.parameters() if scratch.head else ())):
            tensor.requires_grad_(tensor.is_floating_point())
        gradients: Any = [None]
        with model_failures() as failures:
            prediction = scratch(sample.with_rows(x), RUNNING)
            try:
                scores = prediction.scores
            except TipiError:  # which a method that needs the scores will raise itself
                return signature
            signature = replace(
                signature, parser=replace(signature.parser, sigmoid=_is_sigmoid(scores))
            )
            if wanted and scores.requires_grad:
                gradients = run_model(torch.autograd.grad, scores.sum(), wanted, allow_unused=True)
        reached = not learning or any(each is not None for each in gradients[: len(learning)])
        if not self._learns or (reached and not failures):
            return signature
        if any(map(is_quantized, scratch.model.modules())):
            cause = QUANTIZED
        else:
            cause = (
                failures[0] if failures else "no_grad or detach cuts off the parameters that learn"
            )
        return replace(signature, no_gradient=f"no gradient can be taken ({cause})")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unchecked": None}


def _agree(first: Tensor, second: Tensor) -> bool:
    allowed = _TOLERANCE * first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=allowed, equal_nan=True)


def _is_sigmoid(scores: Tensor) -> bool:
    """Logits may lie in [0, 1] as well, so only the graph can tell."""
    node = scores.grad_fn
    while node is not None and node.name().startswith(_PASSES_ON):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
