"""`tipi.adapt`, the library's one entry point."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.core.adapter import Adapter, own_autograd
from tipi.core.background import BackgroundAdapter
from tipi.methods import DEFAULT, Method, configure
from tipi.network.network import Network
from tipi.network.normalization import PerChannel
from tipi.network.outputs import Task


def adapt(
    model: nn.Module,
    method: str | Method = DEFAULT,
    *,
    preset: str | None = None,
    seed: int = 0,
    task: Task = "classification",
    normalization: tuple[PerChannel, PerChannel] | None = None,
    output: Callable[[Any], Tensor] | None = None,
    source_data: Iterable[Any] | None = None,
    background: bool = False,
    bfloat16: bool | None = None,
    **options: Any,
) -> Adapter:
    """Return a module that stands in for `model` and adapts as it is called.

    The model is copied, and never changed.

    Args:
        method: A method's name, or its settings object.
        preset: The paper's settings for a data set: cifar10, cifar100, imagenet, digits, visda17.
        seed: Decides all of the adapter's randomness. Torch's global generator is not used.
        task: How the outputs are read: classification, dense, multilabel or regression.
        normalization: The mean and std already applied to the input. timm models carry theirs.
        output: Picks the logits from what the model returns, where that is ambiguous.
        source_data: Batches of clean inputs, for EATA's Fisher term. Labels are ignored.
        background: Learn in a thread, so that a call costs one forward pass. Not reproducible.
        bfloat16: Take gradients in bfloat16. The default method does so where it is faster.
        options: Settings of the method, which override the preset's.
    """
    method = configure(method, preset, **options)
    if not isinstance(seed, Integral):
        raise TipiError(f"seed must be a whole number, not {seed!r}")
    with own_autograd():
        network = Network(
            model, parameters=method.learns, task=task, normalization=normalization, output=output
        )
        method.check(network, has_source_data=source_data is not None)
        kind = BackgroundAdapter if background else Adapter
        return kind(network, method, seed=seed, source_data=source_data, bfloat16=bfloat16)
