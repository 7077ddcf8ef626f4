"""`tipi.adapt`, the library's one entry point."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.problem_types import declared_task
from tipi.core.adapter import Adapter
from tipi.core.background import BackgroundAdapter
from tipi.core.copying import innermost
from tipi.core.locking import own_autograd
from tipi.core.network import Network
from tipi.core.normalization import Normalization, PerChannel
from tipi.core.probe import Probe
from tipi.methods import DEFAULT, Method, configure
from tipi.tasks import TASKS
from tipi.tasks.outputs import OutputParser


def adapt(
    model: nn.Module,
    method: str | Method | type[Method] = DEFAULT,
    *,
    preset: str | None = None,
    seed: int = 0,
    task: str | None = None,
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
        method: A method's name, `module:Class` for one of your own, or its settings object.
        preset: The paper's settings for a data set: cifar10, cifar100, imagenet, digits, visda17.
        seed: Decides all of the adapter's randomness. Torch's global generator is not used.
        task: How the outputs are read: classification, dense, multilabel or regression.
            By default what a transformers model's `problem_type` says, or else classification.
        normalization: The mean and std already applied to the input. timm models carry theirs.
        output: Picks the logits from what the model returns, where that is ambiguous.
        source_data: Batches of inputs like the training ones. Labels are ignored. The default
            method keeps a summary of a few hundred; EATA takes its Fisher term from about 2,000.
        background: Learn in a thread, so that a call costs one forward pass. Not reproducible.
        bfloat16: Take gradients in bfloat16. The default method does so where it is faster.
        options: Settings of the method, which override the preset's.
    """
    method = configure(method, preset, **options)
    if not isinstance(seed, Integral):
        raise TipiError(f"seed must be a whole number, not {seed!r}")
    if not (output is None or callable(output)):
        raise TipiError(f"output is {output!r}; give a function, such as lambda out: out[0]")
    with own_autograd():
        given = None if normalization is None else Normalization.of(normalization)
        network = Network(model, method.learns, given)
        head = network.head
        width = getattr(head, "out_features", getattr(head, "out_channels", None))
        kind = TASKS[task or declared_task(network.model)]
        parser = OutputParser(kind(), width, isinstance(head, nn.Linear), output)
        method.check(network, parser, has_source_data=source_data is not None)
        unchecked = innermost(model) if network.original.has_functions else None
        probe = Probe(parser, learns=bool(method.learns), unchecked=unchecked)
        return (BackgroundAdapter if background else Adapter)(
            network, method, probe, seed=seed, source_data=source_data, bfloat16=bfloat16
        )
