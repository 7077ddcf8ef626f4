"""Measuring a window on the unadapted model, so that nothing that was learned can sway it."""

import torch
from torch import Tensor

from tipi.core.statistics import RUNNING
from tipi.methods.step import Step
from tipi.methods.stream.alignment import align
from tipi.methods.stream.correction import in_parts, votes
from tipi.methods.stream.moments import NormLayers
from tipi.methods.stream.settings import StreamOptions
from tipi.methods.stream.summary import SourceSummary


def probe(
    window: Step, options: StreamOptions, layers: NormLayers, summary: SourceSummary
) -> tuple[Tensor, Tensor]:
    """The window's moments, and its mix of classes.

    A shift drives the answers toward a few classes, so those are counted in a second pass, with
    the statistics moved a little.
    """
    model, moments, mixes = window.network.state, [], []
    target = summary.moments if summary.moments.numel() else layers.running
    shares = [options.probe_blend] * len(layers.widths)
    for part in in_parts(window, gradient=False):
        with model.untouched():
            model.restore(window.origin)
            with layers.measuring() as measured:
                answers = part.run(RUNNING)
            if model.has_statistics:
                answers, _ = align(part, options, layers, target, shares)
        moments.append(len(part.x) * measured())
        mixes.append(len(part.x) * votes(answers))
    return torch.stack(moments).sum(0) / len(window.x), torch.stack(mixes).sum(0) / len(window.x)
