"""Answering a batch of which some rows, or all, cannot be used."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tipi.network.call import Call
from tipi.network.network import Network
from tipi.network.statistics import RUNNING
from tipi.network.trees import map_rows, map_tensors


def finite_rows(x: Tensor) -> Tensor:
    rows = x.unsqueeze(-1).flatten(1)
    # A sum is several times as quick, and is finite unless a value is not or it overflows.
    good = rows.sum(1).isfinite()
    return good if good.all() else rows.isfinite().all(1)


def answerable_rows(network: Network, call: Call) -> Tensor:
    """Those whose scores hold no NaN under the running statistics, where no row affects another."""
    with network.untouched():
        return ~network.forward(call, RUNNING).scores.isnan().flatten(1).any(1)


def answer_rows(network: Network, call: Call, good: Tensor, respond: Callable[[Call], Any]) -> Any:
    """Let `respond` answer the good rows, and fill the others with NaN."""
    rows = int(good.sum())
    if rows == len(call) > 0:
        output = respond(call)
    else:
        some = respond(call.map_rows(lambda t: t[good])) if rows else _blank(network, call)
        output = map_rows(lambda t: _spread(t.detach(), good), some, rows=rows)
    return map_tensors(
        lambda t: t.detach().to(network.dtype) if t.is_floating_point() else t, output
    )


def _blank(network: Network, call: Call) -> Any:
    """An output with no rows. Many models cannot be called on an empty batch."""
    with network.untouched():
        output = network(call.map_rows(lambda t: t.new_zeros(2, *t.shape[1:])), RUNNING).output
    return map_rows(lambda t: t[:0], output, rows=2)


def _spread(values: Tensor, rows: Tensor) -> Tensor:
    """Put `values` in the given rows of a tensor of NaN, or of -1 for whole numbers."""
    fill = math.nan if values.is_floating_point() else -1 if values.is_signed() else 0
    spread = values.new_full((len(rows), *values.shape[1:]), fill)
    spread[rows] = values
    return spread
