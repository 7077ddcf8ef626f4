"""A timm or transformers model on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from tipi.common.errors import TipiError
from tipi.models.folder import from_library
from tipi.models.pretrained import Pretrained


def load(name: str, weights: Path | None) -> Pretrained:
    repository = name.removeprefix("hf-hub:")
    try:
        config = Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub's errors follow whichever HTTP client it uses
        raise TipiError(
            f"{repository} is not a folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}); check the name, your access to it and the connection"
        ) from error
    return from_library(repository, config, "hf-hub", weights)
