"""Time and peak memory of the default method, TIPI and TENT, beside the authors'.

    python benchmarks/cost.py IMAGES --tipi CLONE --tent CLONE

The clones are of atuannguyen/TIPI and DequanWang/tent. Without them, only the default method is
timed. Each contender has a process of its own, for its memory, and they take turns round by round,
so that a busy moment weighs on all alike.
"""

import argparse
import multiprocessing
import runpy
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import tipi
from tipi.bench.metrics import PeakMemory
from tipi.bench.samples import Sample
from tipi.data.streams import Shift
from tipi.models import load_model


def authors_tent(model, options):
    tent = runpy.run_path(options.tent / "tent.py")
    parameters, _ = tent["collect_params"](tent["configure_model"](model))
    return tent["Tent"](model, torch.optim.SGD(parameters, 0.00025, momentum=0.9))


def authors_tipi(model, options):
    program = runpy.run_path(options.tipi / "tipi.py")
    return program["TIPI"](model, random_init_adv=True, tent_coeff=1.0)


PLAIN, PEER, CLEAN = "Plain inference", "Authors' TIPI", "Default, clean"
CONTENDERS = {
    PLAIN: lambda model, _: torch.no_grad()(model),
    "Default, shifted": lambda model, _: tipi.adapt(model),
    CLEAN: lambda model, _: tipi.adapt(model),
}
COMPARED = {
    "Authors' TENT": authors_tent,
    PEER: authors_tipi,
    "`tent`": lambda model, _: tipi.adapt(model, "tent", preset="imagenet"),
    "`tipi`": lambda model, options: tipi.adapt(model, "tipi", bfloat16=options.bfloat16),
}
# The default method is timed from its 65th sample to its 448th, while it still learns the most.
ROUNDS, WARM_UP, TIMED = 2, 64, 384
contender = {}


def enter(name, options):
    warnings.simplefilter("ignore")  # the authors' programs ask for CUDA's autocast
    model = load_model(options.model, options.weights)
    module = model.module.to(options.device)
    contender["tensor"] = model.preprocessing.tensor
    contender["memory"] = PeakMemory(options.device)
    contender["call"] = (CONTENDERS | COMPARED)[name](module, options)


def answer(pixels, options):
    """Seconds per image, the peak memory so far, and the adapter's mode if it has one."""
    seconds, call = 0, contender["call"]
    for first in range(0, len(pixels), options.batch_size):
        x = contender["tensor"](pixels[first : first + options.batch_size]).to(options.device)
        start = time.perf_counter()
        call(x).cpu()  # which waits for the device
        seconds += time.perf_counter() - start
        contender["memory"].update()
    mode = call.status().mode if isinstance(call, tipi.Adapter) else None
    return seconds / len(pixels), contender["memory"].bytes, mode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a labelled folder, or an .npz")
    parser.add_argument("--tipi", type=Path)
    parser.add_argument("--tent", type=Path)
    parser.add_argument("--model", default="resnet50.tv_in1k")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--batch-size", type=int, default=16, choices=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="for our `tipi`")
    options = parser.parse_args()

    model = load_model(options.model, options.weights)
    sample = Sample(options.images, None, None, WARM_UP + TIMED, crop=False)
    order = np.random.default_rng(0).permutation(WARM_UP + TIMED)
    shifts = Shift(), Shift("gaussian_noise", 3)
    clean, noisy = (sample.load(shift, model).images[order] for shift in shifts)
    on_cpu = options.device.type == "cpu"

    def share(name, turn):
        """A contender's images for one round. Round 0 warms up."""
        if name in COMPARED and on_cpu:  # their work repeats at every batch, and is slow
            return noisy[turn * 64 :][: max(12, options.batch_size) if turn else 4]
        pixels = clean if name == CLEAN else noisy
        part = [pixels[:WARM_UP], *np.split(pixels[WARM_UP:], ROUNDS)][turn]
        return part[:64] if name == PLAIN else part

    names = CONTENDERS | COMPARED if options.tipi and options.tent else CONTENDERS
    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn, enter, (name, options)) for name in names}
    rounds = [
        {n: pool.submit(answer, share(n, turn), options).result() for n, pool in pools.items()}
        for turn in range(ROUNDS + 1)
    ]

    seconds = {name: np.mean([turn[name][0] for turn in rounds[1:]]) for name in names}
    print("| | ms per image | × plain inference | Speed, × the authors' TIPI | Added memory, MB |")
    print("|---|---:|---:|---:|---:|")
    for name, (_, memory, mode) in rounds[-1].items():
        own, label = seconds[name], f"{name} ({mode})" if mode else name
        speed = f"{seconds[PEER] / own:.2f}" if PEER in seconds else ""
        figures = f"{1000 * own:.2f} | {own / seconds[PLAIN]:.2f} | {speed} | {memory / 1e6:.0f}"
        print(f"| {label} | {figures} |")


if __name__ == "__main__":
    main()
