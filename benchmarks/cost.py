"""Time and peak memory of the default method, TIPI and TENT, beside the authors', on ResNet-50.

    python benchmarks/cost.py IMAGES --tipi CLONE --tent CLONE

The clones are of atuannguyen/TIPI and DequanWang/tent. Each contender has a process of its own, for
its memory, and they take turns round by round, so that a busy moment weighs on all alike.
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
    "Default, learning": lambda model, _: tipi.adapt(model),
    "Default, holding": lambda model, _: tipi.adapt(model),
}
# The default method settles in 64 samples, and then its work repeats every 384.
ROUNDS, SETTLING, CYCLE = 3, 64, 384
contender = {}


def enter(name, clones):
    warnings.simplefilter("ignore")  # the authors' programs ask for CUDA's autocast
    model = load_model(MODEL)
    contender["tensor"] = model.preprocessing.tensor
    contender["memory"] = PeakMemory(torch.device("cpu"))
    contender["call"] = CONTENDERS[name](model.module, clones)


def answer(pixels, batch_size):
    """Seconds per image, the peak memory so far, and the adapter's mode if it has one."""
    seconds = 0
    for batch in np.split(pixels, len(pixels) // batch_size):
        x = contender["tensor"](batch)
        start = time.perf_counter()
        contender["call"](x)
        seconds += time.perf_counter() - start
        contender["memory"].update()
    mode = contender["call"].status().mode if isinstance(contender["call"], tipi.Adapter) else None
    return seconds / len(pixels), contender["memory"].bytes, mode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--tipi", type=Path, required=True)
    parser.add_argument("--tent", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, default=16, choices=[1, 2, 4, 8, 16, 32, 64])
    options = parser.parse_args()

    fit, files = load_model(MODEL).preprocessing.fit, list_images(options.images)
    chosen = np.random.default_rng(0).permutation(len(files))[: SETTLING + CYCLE]
    clean = np.stack([fit(read_image(files[index]), crop=False) for index in chosen])
    noisy = np.array(corrupted(clean, "gaussian_noise", 3))

    def share(name, turn):
        """A contender's images for one round. Round 0 warms up."""
        if not name.startswith("Default"):
            return np.split(noisy, len(noisy) // max(8, options.batch_size))[turn]
        pixels = clean if name.endswith("holding") else noisy
        return [pixels[:SETTLING], *np.split(pixels[SETTLING:], ROUNDS)][turn]

    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn, enter, (name, options)) for name in CONTENDERS}
    rounds = [
        {
            n: pool.submit(answer, share(n, turn), options.batch_size).result()
            for n, pool in pools.items()
        }
        for turn in range(ROUNDS + 1)
    ]

    seconds = {name: np.mean([turn[name][0] for turn in rounds[1:]]) for name in pools}
    print("| | ms per image | × plain inference | Speed, × the authors' TIPI | Added memory, MB |")
    print("|---|---:|---:|---:|---:|")
    for name, (_, memory, mode) in rounds[-1].items():
        if mode and not name.endswith(mode):
            raise SystemExit(f"{name} was {mode} on these images; choose others")
        own, plain, peer = (seconds[n] for n in (name, "Plain inference", "Authors' TIPI"))
        figures = f"{1000 * own:.0f} | {own / plain:.2f} | {peer / own:.2f} | {memory / 1e6:.0f}"
        print(f"| {name} | {figures} |")


if __name__ == "__main__":
    main()
