"""Time of each published method here, beside its authors' program with the same settings.

    pip install einops iopath yacs
    python benchmarks/rivals.py runs/data CLONES

CLONES holds DequanWang/tent, mr-eggplant/EATA, mr-eggplant/SAR, Jhyun17/DeYO, atuannguyen/TIPI and
mariodoebler/test-time-adaptation. The two sides take turns on each batch, and times are medians.
Work is counted per image: how often it passes forward, and how often its logits get a gradient.
That shows what the filters let through, and there is a ratio only where the two sides agree.
"""

import argparse
import contextlib
import copy
import io
import math
import runpy
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torchvision.transforms import Normalize

import tipi
from tipi.bench.samples import Sample
from tipi.data.streams import Shift
from tipi.models import load_model

# The weights, the images, the batch size and the number of timed batches.
MODELS = {
    "cifar10-resnet20": ("weights/cifar10_resnet20.safetensors", "cifar10_test.npz", 64, 15),
    "resnet18.tv_in1k": (None, "imagenet_val_1300", 16, 4),
}
RATE = 0.00025
SGD = partial(torch.optim.SGD, lr=RATE, momentum=0.9)


def configured(path, model):
    """A program in TENT's mould, and the parameters that it would learn in `model`."""
    program = SimpleNamespace(**runpy.run_path(path))
    return program, program.collect_params(program.configure_model(model))[0]


def tent(model, clones, classes):
    program, parameters = configured(clones / "tent/tent.py", model)
    return program.Tent(model, SGD(parameters)), {"rate": RATE}


def eata(model, clones, classes):
    program, parameters = configured(clones / "EATA/eata.py", model)
    entropy, cosine = 0.4 * math.log(classes), 0.4 if classes == 10 else 0.05
    theirs = program.EATA(model, SGD(parameters), e_margin=entropy, d_margin=cosine)
    return theirs, {"rate": RATE, "cosine_margin": cosine}


def sar(model, clones, classes):
    program, parameters = configured(clones / "SAR/sar.py", model)
    sam = runpy.run_path(clones / "SAR/sam.py")["SAM"]
    optimizer = sam(parameters, torch.optim.SGD, **SGD.keywords)
    theirs = program.SAR(model, optimizer, margin_e0=0.4 * math.log(classes))
    # Their threshold for a reset is fixed at 0.2, and ours scales with the number of classes.
    return theirs, {"rate": RATE, "collapse_entropy": 0.2 * math.log(1000, classes)}


def deyo(model, clones, classes):
    program, parameters = configured(clones / "DeYO/methods/deyo.py", model)
    with mock.patch.object(sys, "argv", ["deyo"]):
        defaults = runpy.run_path(clones / "DeYO/config.py")["get_args"]()
    margins = {"deyo_margin": 0.5 * math.log(classes), "margin_e0": 0.4 * math.log(classes)}
    theirs = program.DeYO(model, defaults, SGD(parameters), **margins)
    return partial(theirs, iter_=0), {"rate": RATE, "drop_margin": defaults.plpd_threshold}


def roid(model, clones, classes):
    root = clones / "test-time-adaptation/classification"
    # These two would import every other method and model. ROID only tests for that one class.
    sys.modules["methods"] = SimpleNamespace(__path__=[str(root / "methods")], __spec__=None)
    sys.modules["models.model"] = SimpleNamespace(ResNetDomainNet126=())
    sys.path.append(str(root))
    from conf import cfg
    from methods.roid import ROID

    cfg.merge_from_file(root / "cfgs/imagenet_c/roid.yaml")
    cfg.CORRUPTION.DATASET = "cifar10_c" if classes == 10 else "imagenet_c"  # the images' size
    cfg.TEST.BATCH_SIZE = 64 if classes == 10 else 16
    return ROID(cfg, model, classes), {}


def paper(model, clones, classes):
    program = runpy.run_path(clones / "TIPI/tipi.py")
    return program["TIPI"](model, random_init_adv=True, tent_coeff=1.0), {}


# Each gives the authors' adapter, and the options that make ours equal to it.
METHODS = {"tent": tent, "eata": eata, "sar": sar, "deyo": deyo, "roid": roid, "tipi": paper}


def counting(model, work):
    """A copy of `model` that adds up the rows that it answers, and those that get a gradient."""

    def backward(gradient):
        work[1] += gradient.any(1).sum().item()

    def forward(module, inputs, logits):
        work[0] += len(logits)
        if logits.requires_grad:
            logits.register_hook(backward)

    model = copy.deepcopy(model)
    model.register_forward_hook(forward)
    return model


def race(method, model, classes, batches, clones):
    """Milliseconds per image on each batch, and work per image: the authors', then ours."""
    torch.manual_seed(0)
    work, seconds = np.zeros((2, 2)), np.zeros((len(batches), 2))
    theirs, options = METHODS[method](counting(model, work[0]), clones, classes)
    calls = theirs, tipi.adapt(counting(model, work[1]), method, **options)
    for turn, x in enumerate(batches):
        for side in (0, 1) if turn % 2 else (1, 0):
            start = time.perf_counter()
            calls[side](x)
            seconds[turn, side] = time.perf_counter() - start
        if turn == 0:  # it warms up
            work[:] = 0
    return 1000 * seconds[1:] / len(x), work / len(x) / (len(batches) - 1)


def table(name, options):
    weights, images, size, rounds = MODELS[name]
    count = size * (1 + (options.rounds or rounds))
    loaded = load_model(name, weights and options.data / weights)
    sample = Sample(str(options.data / images), None, None, count, crop=False)
    pixels = np.random.default_rng(0).permutation(
        sample.load(Shift("gaussian_noise", 3), loaded).images
    )
    # The authors' ROID augments pixels in [0, 1], so the model normalises them itself.
    batches = (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255).split(size)
    normalize = Normalize(loaded.preprocessing.mean, loaded.preprocessing.std)
    model = torch.nn.Sequential(normalize, loaded.module)

    print(f"| {name}, batch {size} | Authors', ms per image | Ours | Time, × the authors' ", end="")
    print("| Range | Forward, theirs / ours | Gradients, theirs / ours |\n|---|" + "---:|" * 6)
    for method in options.only:
        with contextlib.redirect_stdout(io.StringIO()):  # SAR announces its resets
            times, work = race(method, model, len(loaded.labels), batches, options.clones)
        ratios = times[:, 1] / times[:, 0]
        cells = [f"{median:.2f}" for median in np.median(times, 0)]
        if np.allclose(*work, rtol=0, atol=0.1):
            cells += [f"{np.median(ratios):.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}"]
        else:
            cells += ["unlike work", ""]
        cells += [f"{theirs:.2f} / {ours:.2f}" for theirs, ours in work.T]
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the images and weights named in MODELS")
    parser.add_argument("clones", type=Path)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, help="timed batches, after one to warm up")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the authors' programs ask for CUDA's autocast
    for name in options.models:
        table(name, options)
        print()


if __name__ == "__main__":
    main()
