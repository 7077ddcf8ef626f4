"""Wall time and peak memory of the commands, on a small input and on ten times as much.

    python benchmarks/commands.py IMAGES

The inputs are made from IMAGES, and each run has an empty cache. The time per image is the slope
between the two sizes, and start-up is what is left. Memory needs Linux. It is the resident size
without mapped files, summed over the command's processes, so pages that forks share count twice.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

import tipi
from tipi.data.images import list_images, read_image
from tipi.data.video import read_frames
from tipi.models import load_model

TIPI = Path(sysconfig.get_path("scripts")) / "tipi"
SMALL, LARGE = "mobilenetv3_small_100.lamb_in1k", "resnet18.tv_in1k"
PHOTO, FRAME, BATCH = (640, 480), (1280, 720), 16
SUITE = f"""
batch_sizes = [{BATCH}]
data = [{{ label = "Photos", model = "{SMALL}", source = "input", corruptions = ["fog"] }}]
methods = [{{ name = "source" }}, {{ name = "tipi-stream" }}]
"""
COLUMNS = "| | Images | Seconds | Start-up, s | ms per image | Peak memory, MB |"


def photos(options, size):
    for file in itertools.cycle(np.random.default_rng(0).permutation(list_images(options.images))):
        yield Image.fromarray(read_image(file)).resize(size, Image.Resampling.BILINEAR)


def folder(place, count, options):
    (path := place / "input").mkdir()
    for index, photo in enumerate(itertools.islice(photos(options, PHOTO), count)):
        photo.save(path / f"{index}.jpg", quality=90)
    return path


def labelled(place, count, options):
    """The labels are arbitrary, as no accuracy is read."""
    path = folder(place, count, options)
    rows = "".join(f"{index}.jpg,{index % 2}\n" for index in range(count))
    (path / "labels.csv").write_text(f"file,label\n{rows}")
    return path


def video(place, count, options):
    """H.264 that pans across each photo for 8 frames."""
    scenes = map(np.asarray, photos(options, FRAME))
    frames = (np.roll(scene, 8 * step, 1) for scene in scenes for step in range(8))
    with av.open(path := place / "input.mp4", "w") as container:
        size = {"width": FRAME[0], "height": FRAME[1]}
        stream = container.add_stream("libx264", 30, {"preset": "superfast"}, **size)
        for pixels in itertools.islice(frames, count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def megabytes(pid):
    try:
        own = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(f.read_text() for f in Path(f"/proc/{pid}/task").glob("*/children"))
    except FileNotFoundError, ProcessLookupError:  # it has just ended
        return 0
    return sum(map(int, own)) * 1024 / 1e6 + sum(map(megabytes, children.split()))


def run(line, place):
    """Seconds and peak megabytes. The model is on disk already, so the hub is not asked."""
    environment = os.environ | {"TIPI_CACHE": str(place / "cache"), "HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([TIPI, *line.split()], cwd=place, env=environment, **pipes)
    with process, ThreadPoolExecutor(1) as pool:
        ended = pool.submit(process.communicate)
        while wait([ended], 0.05).not_done:
            peak = max(peak, megabytes(process.pid))
    if process.returncode:
        raise SystemExit(f"tipi {line} failed:\n{ended.result()[0]}")
    return time.perf_counter() - start, peak


def places(count, options):
    """An empty folder for the small input, and one for the large. Both hold whole batches."""
    small = BATCH * max(1, round(options.scale * count / BATCH))
    for size in (small, 10 * small):
        with tempfile.TemporaryDirectory() as place:
            yield Path(place), size


def slope(counts, seconds):
    return (seconds[1] - seconds[0]) / (counts[1] - counts[0])


def row(name, counts, seconds, memory):
    each = slope(counts, seconds)
    return (
        f"| {name} | {counts[0]} → {counts[1]} | {seconds[0]:.1f} → {seconds[1]:.1f} "
        f"| {seconds[0] - each * counts[0]:.1f} | {1000 * each:.1f} "
        f"| {memory[0]:.0f} → {memory[1]:.0f} |"
    )


def library(model, path, rows):
    """Seconds for the same frames as tensors in memory, and the adapter's last mode."""
    steps = model.preprocessing
    frames = map(read_image, list_images(path)) if path.is_dir() else read_frames(path)
    batches = steps.tensor(np.stack([steps.fit(frame) for frame in frames])).split(BATCH)
    adapter = tipi.adapt(model.module, normalization=(steps.mean, steps.std))
    adapter.fork()(batches[0])  # or the small size alone would pay for the first pass
    start = time.perf_counter()
    answers = [adapter(x) for x in batches]
    seconds = time.perf_counter() - start
    written = [json.loads(line)["class_index"] for line in rows.read_text().splitlines()]
    if np.concatenate(answers).argmax(1).tolist() != written:
        raise SystemExit(f"the command and the library answer differently on {path.name}")
    return seconds, adapter.status().mode


def usage(options):
    seconds = [run("--help", Path())[0] for _ in range(10)][1:]
    print(f"`tipi --help`: median {np.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def predict(options):
    print(f"{COLUMNS} Library, ms per image | × the library | Mode |\n|---|{'---:|' * 7}---|")
    for name, make in itertools.product(options.models, (folder, video)):
        model, results = load_model(name), []
        for place, count in places(96 if name == SMALL else 32, options):
            path = make(place, count, options)
            command = run(f"predict {name} {path.name} --out rows.jsonl --device cpu", place)
            results.append((count, *command, *library(model, path, place / "rows.jsonl")))
        counts, seconds, memory, own, modes = zip(*results, strict=True)
        each = slope(counts, own)
        print(
            row(f"{name}, {make.__name__}", counts, seconds, memory),
            f"{1000 * each:.1f} | {slope(counts, seconds) / each:.2f} | {modes[1]} |",
            flush=True,
        )


def growth(line, count, options):
    load_model(SMALL)
    results = []
    for place, size in places(count, options):
        labelled(place, size, options)
        (place / "suite.toml").write_text(SUITE)
        results.append((size, *run(f"{line} --out output", place)))
    print(f"{COLUMNS}\n|---|{'---:|' * 5}")
    print(row(f"`tipi {line.split()[0]}`", *zip(*results, strict=True)))


PARTS = {
    "help": usage,
    "predict": predict,
    "corrupt": partial(growth, "corrupt input --size 224 --severity 3", 16),
    "train": partial(growth, f"train {SMALL} input --epochs 1 --batch-size 16 --device cpu", 48),
    "bench": partial(growth, "bench suite.toml --device cpu", 48),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE], help="for predict")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every input's size")
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](options)
        print(flush=True)


if __name__ == "__main__":
    main()
