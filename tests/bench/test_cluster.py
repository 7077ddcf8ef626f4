import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from extras import needs

from tipi.common.errors import TipiError

pytestmark = [pytest.mark.usefixtures("no_figures"), needs("ray")]

HEAD = """
import sys, ray
cluster = ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False,
                   object_store_memory=100_000_000, _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def address():
    """A real cluster, which talks to nothing but loopback."""
    # Ray's socket paths must be short, which pytest's folders are not.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        patch.setenv("HOME", home)
        # Without this file a head asks cloud metadata services where it is, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        command = [sys.executable, "-c", HEAD, home]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            address = head.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:")
            yield address


def test_ray_gives_the_local_results_though_a_worker_is_killed(bench, address):
    bench.run()
    local = bench.answers()
    bench.out = bench.folder / "on-ray"
    bench.script("hang")

    with ThreadPoolExecutor() as pool:
        run = pool.submit(bench.run, "--ray", address)
        pids = bench.hanging(lambda: not run.done())
        os.kill(pids[-1], signal.SIGKILL)
        bench.wait_for_exit(*pids)
        assert run.result().exit_code == 0
    assert bench.answers() == local
    assert len(bench.records()) == 2


def test_a_cluster_without_a_gpu_is_refused_and_not_waited_for(bench, address):
    with pytest.raises(TipiError, match="no GPU"):
        bench.run("--ray", address, "--device", "cuda")


def test_no_cluster_is_started_on_the_users_behalf(bench, address):
    with pytest.raises(TipiError, match="address of a running cluster"):
        bench.run("--ray", "local")
