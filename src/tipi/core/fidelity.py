"""Checking that a copy of the user's model answers as the model does."""

from typing import Any

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.trees import map_tensors, tensors_in
from tipi.core.cloning import Memo, clone, shared_functions
from tipi.core.copying import cast_like, example, unwrapped
from tipi.core.failures import model_failures
from tipi.core.inputs import ModelInputs


def check_copy(model: nn.Module, inputs: ModelInputs) -> None:
    """Refuse a model whose hooks reach it in a way that copying cannot follow.

    The copy is a fresh one, since the user may have changed the model since `adapt`.
    """
    memo: Memo = {id(weight): weight for weight in model.parameters()}
    twin = unwrapped(clone(model, memo))
    # Mirrored, or features left over from the user's own trial of this batch would pass.
    inputs = inputs.with_rows(map_tensors(lambda t: t.flip(-1), inputs.rows[0]))
    inputs = ModelInputs(cast_like(example(model), inputs.arguments), inputs.signature)
    copied, own = _answer(twin, inputs), _answer(model, inputs)
    # A model that draws random numbers does not agree with itself either.
    if own is not None and not _same(own, copied) and _same(own, _answer(model, inputs)):
        names = {getattr(f, "__qualname__", repr(f)) for _, _, f in shared_functions(memo)}
        raise TipiError(
            "a copy of the model does not answer as the model does, because a hook or function "
            f"reaches the original ({', '.join(sorted(names))}); make it a method of the model"
        )


def _answer(model: nn.Module, inputs: ModelInputs) -> list[Tensor] | None:
    """The output in evaluation mode, or None if the model fails. The model is left as it was."""
    before = [(vars(layer), vars(layer).copy()) for layer in model.modules()]
    try:
        for attributes, own in before:
            attributes.update(training=False, _buffers=map_tensors(torch.clone, own["_buffers"]))
        with model_failures():
            return tensors_in(inputs.apply(model))
        return None
    finally:
        for attributes, own in before:
            attributes.update(own)


def _same(first: list[Tensor], second: Any) -> bool:
    shapes = [[t.shape for t in tensors or ()] for tensors in (first, second)]
    return shapes[0] == shapes[1] and all(
        torch.allclose(a, b, rtol=1e-2, atol=1e-4, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
