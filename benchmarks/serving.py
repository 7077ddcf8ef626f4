"""What serving costs: throughput beside the library's, a stream's memory, and a soak.

    python benchmarks/serving.py IMAGES --minutes 10

All use the default method on the CPU, and servers of their own on loopback. Memory is resident
size, and needs Linux.
"""

import argparse
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import torch
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

import tipi
from tipi.bench.metrics import PeakMemory
from tipi.data.corruptions import corrupted
from tipi.data.images import list_images, read_image
from tipi.models import load_model

SMALL, LARGE = "resnet18.tv_in1k", "resnet50.tv_in1k"
ROUND = 32  # Samples in a timed turn: enough for a method that buffers them to take its step.


@contextmanager
def server(model):
    with tempfile.TemporaryDirectory() as state:
        line = [sys.executable, "-m", "tipi.cli", "serve", model, "--device=cpu", "--port=0"]
        process = subprocess.Popen([*line, f"--state={state}"], stderr=subprocess.PIPE, text=True)
        with process, ThreadPoolExecutor(1) as echo:
            try:
                for said in process.stderr:
                    if found := re.match(r"serving .* at http://(\S+);", said):
                        break
                    sys.stderr.write(said)
                else:
                    sys.exit("the server did not start")
                echo.submit(sys.stderr.writelines, process.stderr)
                yield found[1]
            finally:
                process.terminate()


def infer(client, model, stream, x):
    batch = triton.InferInput("input", list(x.shape), "FP32")
    batch.set_data_from_numpy(x)
    return client.infer(Path(model).name, [batch], sequence_id=stream).as_numpy("output")


def get(address, path):
    return httpx.get(f"http://{address}/{path}", trust_env=False, timeout=60).raise_for_status()


def megabytes(address):
    text = get(address, "metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return families["process_resident_memory_bytes"].samples[0].value / 1e6


def adapted(model):
    return tipi.adapt(
        model.module, normalization=(model.preprocessing.mean, model.preprocessing.std)
    )


def noisy(model, folder, count=8 * ROUND):
    """Inputs under a shift, so that the streams have something to learn."""
    fit = model.preprocessing.fit
    files = itertools.islice(itertools.cycle(list_images(folder)), count)
    pixels = corrupted(np.stack([fit(read_image(file)) for file in files]), "gaussian_noise", 3)
    return model.preprocessing.tensor(np.array(pixels)).numpy()


def throughput(options):
    """The two take turns over the same samples, so that a busy moment weighs on both alike."""
    model = load_model(options.model)
    inputs = noisy(model, options.images)
    print("| Batch | Library, images/s | Over HTTP | Ratio | Updates, library / server |")
    print("|---|---|---|---|---|")
    with server(options.model) as address, closing(triton.InferenceServerClient(address)) as client:
        for size in (1, 16):
            adapter = adapted(model)
            seconds = np.zeros((options.rounds + 1, 2))
            chunks = itertools.cycle(np.split(inputs, len(inputs) // ROUND))
            for turn, chunk in zip(seconds, chunks, strict=False):
                start = time.perf_counter()
                for x in np.split(chunk, ROUND // size):
                    adapter(torch.from_numpy(x))
                middle = time.perf_counter()
                for x in np.split(chunk, ROUND // size):
                    infer(client, options.model, size, x)
                turn[:] = middle - start, time.perf_counter() - middle
            library, http = ROUND / seconds[1:].mean(0)
            record = get(address, f"streams/{size}").json()
            print(
                f"| {size} | {library:.1f} | {http:.1f} | {http / library:.2f} "
                f"| {adapter.status().updates} / {record['updates']} |"
            )


def resumed_megabytes(name, checkpoint, count):
    origin, streams = adapted(load_model(name)), []
    for _ in range(2):  # The first round only fills the memory that loading the model freed.
        added = PeakMemory(torch.device("cpu"))
        for _ in range(count):
            streams.append(origin.fork())
            streams[-1].load(checkpoint)
        added.update()
    return added.bytes / count / 1e6


def memory(options):
    """Streams are resumed as the server resumes them, which leaves out their buffered inputs.

    That happens in a process of its own, where no step has left freed memory to be used again.
    """
    model = load_model(options.memory_model)
    adapter = adapted(model)
    for x in torch.from_numpy(noisy(model, options.images, options.memory_samples)).split(4):
        adapter(x)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
        adapter.save(path := Path(folder) / "stream.safetensors")
        size = pool.submit(resumed_megabytes, options.memory_model, path, options.memory_streams)
        print(
            f"A further {options.memory_model} stream, after {adapter.status().updates} updates: "
            f"{size.result():.2f} MB in memory, {path.stat().st_size / 1e6:.2f} MB on disk"
        )


def soak(options):
    inputs = noisy(load_model(options.model), options.images)
    requests = itertools.count()

    def feed(address, end):
        latencies, errors = [], []
        with closing(triton.InferenceServerClient(address, network_timeout=600)) as client:
            while (start := time.perf_counter()) < end:
                visit, stream = divmod(next(requests), options.streams)
                x = inputs[(visit + 5 * stream) % len(inputs)][None]
                try:
                    if not np.isfinite(infer(client, options.model, stream + 1, x)).all():
                        errors.append("an answer that is not finite")
                except Exception as error:
                    errors.append(str(error))
                latencies.append(time.perf_counter() - start)
        return latencies, errors

    with server(options.model) as address, ThreadPoolExecutor(options.clients) as pool:
        sizes, start, seconds = [megabytes(address)], time.perf_counter(), 60 * options.minutes
        clients = [pool.submit(feed, address, start + seconds) for _ in range(options.clients)]
        for _ in range(20):
            time.sleep(seconds / 20)
            sizes.append(megabytes(address))
        results = [client.result() for client in clients]
        elapsed = time.perf_counter() - start
        updates = sum(record["updates"] for record in get(address, "streams").json()["streams"])
    latencies = [latency for each, _ in results for latency in each]
    errors = Counter(error for _, each in results for error in each)
    p50, p99 = 1000 * np.percentile(latencies, (50, 99))
    print(
        f"{options.streams} streams, {options.clients} clients, {elapsed:.0f} s: "
        f"{len(latencies)} requests of one image ({len(latencies) / elapsed:.1f}/s), "
        f"{updates} updates, {errors.total()} errors, p50 {p50:.0f} ms, p99 {p99:.0f} ms"
    )
    print(f"Server memory every {seconds / 20:.3g} s, MB:", *(f"{size:.0f}" for size in sizes))
    for error, count in errors.most_common():
        print(f"{count} times: {error}")


def main():
    parts = {part.__name__: part for part in (throughput, memory, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=SMALL, help="for throughput and the soak")
    parser.add_argument("--rounds", type=int, default=8, help="timed, after one to warm up")
    parser.add_argument("--memory-model", default=LARGE)
    parser.add_argument("--memory-streams", type=int, default=150)
    parser.add_argument("--memory-samples", type=int, default=96)
    parser.add_argument("--streams", type=int, default=50)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)
        print(flush=True)


if __name__ == "__main__":
    main()
