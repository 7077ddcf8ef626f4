"""Time and peak memory of TIPI and TENT, ours beside their authors', on ResNet-50.

    python benchmarks/cost.py IMAGES --tipi CLONE --tent CLONE

The clones are of atuannguyen/TIPI and DequanWang/tent. Each contender has a process of its own, for
its memory, and they take turns batch by batch, so that a busy moment weighs on all alike.
"""

import argparse
import multiprocessing
import runpy
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import tipi
from tipi.bench.metrics import PeakMemory
from tipi.data.corruptions import corrupted
from tipi.data.images import list_images, read_image
from tipi.models import load_model

MODEL = "resnet50.tv_in1k"


def authors_tent(model, clones):
    tent = runpy.run_path(clones.tent / "tent.py")
    parameters, _ = tent["collect_params"](tent["configure_model"](model))
    return tent["Tent"](model, torch.optim.SGD(parameters, 0.00025, momentum=0.9))


def authors_tipi(model, clones):
    program = runpy.run_path(clones.tipi / "tipi.py")
    return program["TIPI"](model, random_init_adv=True, tent_coeff=1.0)


CONTENDERS = {
    "Plain inference": lambda model, _: torch.no_grad()(model),
    "Authors' TENT": authors_tent,
    "Authors' TIPI": authors_tipi,
    "`tent`": lambda model, _: tipi.adapt(model, "tent"),
    "`tipi`": lambda model, _: tipi.adapt(model, "tipi"),
    '`tipi`, `perturbation="entropy"`': lambda model, _: tipi.adapt(model, perturbation="entropy"),
}
contender = {}


def enter(name, clones):
    warnings.simplefilter("ignore")  # the authors' programs ask for CUDA's autocast
    model = load_model(MODEL)
    contender["tensor"], contender["memory"] = (
        model.preprocessing.tensor,
        PeakMemory(torch.device("cpu")),
    )
    contender["call"] = CONTENDERS[name](model.module, clones)


def answer(pixels):
    x = contender["tensor"](pixels)
    start = time.perf_counter()
    contender["call"](x)
    seconds = time.perf_counter() - start
    contender["memory"].update()
    return seconds / len(x), contender["memory"].bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--tipi", type=Path, required=True)
    parser.add_argument("--tent", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=3, help="timed, after one to warm up")
    options = parser.parse_args()

    fit = load_model(MODEL).preprocessing.fit
    files = list_images(options.images)[: options.batch_size * (options.batches + 1)]
    pixels = corrupted(np.stack([fit(read_image(file)) for file in files]), "gaussian_noise", 3)
    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn, enter, (name, options)) for name in CONTENDERS}
    rounds = [
        {name: pool.submit(answer, np.array(batch)).result() for name, pool in pools.items()}
        for batch in np.split(pixels, options.batches + 1)
    ]

    seconds = {name: statistics.median(turn[name][0] for turn in rounds[1:]) for name in pools}
    memory = {name: rounds[-1][name][1] for name in pools}
    peer = "Authors' TENT"
    print("| | ms per image | × TENT's time | Added memory, MB | × TENT's memory |")
    print("|---|---|---|---|---|")
    for name in pools:
        print(
            f"| {name} | {1000 * seconds[name]:.0f} | {seconds[name] / seconds[peer]:.2f} "
            f"| {memory[name] / 1e6:.0f} | {memory[name] / memory[peer]:.2f} |"
        )


if __name__ == "__main__":
    main()
