"""A real model that needs no download, for benchmarks/smoke.toml."""

from importlib.metadata import version

from safetensors.torch import load_file, save_file

from tipi.common.files import cache_folder, replacing
from tipi.demo import digits
from tipi.models import Pretrained


def model() -> Pretrained:
    """The demo's digit classifier. It is trained only once, as every cell loads it anew."""
    path = cache_folder() / f"digits-{version('tipi-tta')}.safetensors"
    if not path.exists():
        with replacing(path) as draft:
            save_file(digits.trained_model(seed=0).state_dict(), draft)
    module = digits.untrained_model(seed=0)
    module.load_state_dict(load_file(path))
    return Pretrained(module, digits.PREPROCESSING)
