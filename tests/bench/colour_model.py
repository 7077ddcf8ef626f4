"""A model that names an image's brightest channel, and misbehaves in a cell when told to."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from torch import nn

from tipi.common.files import cache_folder
from tipi.models import Preprocessing, Pretrained


def build(activation=nn.Identity, mean=0.25):
    layers = nn.BatchNorm2d(3), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(3, 3, bias=False))
    module[-1].weight.data = torch.eye(3)
    if multiprocessing.parent_process():
        _follow_script()
    preprocessing = Preprocessing((8, 8), (mean,) * 3, (0.5,) * 3)
    return Pretrained(module, preprocessing, ("red", "green", "blue"))


def with_tanh():
    return build(activation=nn.Tanh)


def with_other_mean():
    return build(mean=0.5)


def without_names():
    return replace(build(), labels=None)


@cache
def _follow_script():
    """Each cell takes the next file in the script folder, and does what its suffix says."""
    for step in sorted(cache_folder().glob("script/*")):
        with suppress(FileNotFoundError):
            step.unlink()
            if step.suffix == ".raise":
                raise RuntimeError("told to <b>fail</b>")
            if step.suffix == ".die":
                os.kill(os.getpid(), signal.SIGKILL)
            if step.suffix == ".hang":
                pids = os.getpid(), os.getppid(), multiprocessing.parent_process().pid
                (cache_folder() / "hanging").write_text(" ".join(map(str, pids)))
                time.sleep(300)
            return
