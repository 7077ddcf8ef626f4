import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")

# The tests' tensors are tiny, and threads only slow them down.
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # extensions report what is left at exit as leaked


@pytest.fixture(scope="session")
def shared():
    """Real data and the original programs' outputs, which are kept outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIPI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
