"""A real model that needs no download, for benchmarks/smoke.toml."""

from safetensors.torch import load_file, save

from tipi.bench.code import code_fingerprint
from tipi.common.files import cache_folder, replacing
from tipi.demo import digits
from tipi.models import Pretrained

_TRAINING = code_fingerprint([digits.trained_model], dependencies=True)


def model() -> Pretrained:
    """The demo's digit classifier. It is trained only once, as every cell loads it anew."""
    path = cache_folder() / f"digits-{_TRAINING}.safetensors"
    if not path.exists():
        with replacing(path) as draft:
            draft.write_bytes(save(digits.trained_model(seed=0).state_dict()))
    module = digits.untrained_model(seed=0)
    module.load_state_dict(load_file(path))
    return Pretrained(module, digits.PREPROCESSING)
