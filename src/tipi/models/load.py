"""What a MODEL argument means."""

import difflib
import re
from pathlib import Path

from tipi.common.errors import TipiError
from tipi.models import builtin, factory, folder
from tipi.models.pretrained import Pretrained

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_model(name: str, weights: Path | None = None) -> Pretrained:
    """Load a classifier in evaluation mode, with its preprocessing and label names.

    `name` is a local folder, a built-in architecture, `package.module:factory`, a Hugging Face
    repository or a timm name. `weights` replaces whatever weights come with it.
    """
    model = find(str(name), None if weights is None else Path(weights).expanduser())
    if getattr(model.module, "num_classes", None) == 0:
        raise TipiError(f"{name} has no classification head; give it one with `tipi train`")
    model.module.eval()
    return model


def find(name: str, weights: Path | None) -> Pretrained:
    """The model as it is stored, which may be a backbone with no head."""
    path = Path(name).expanduser()
    if (path / folder.RECORD).is_file():
        return folder.load(path, weights)
    if (path / "config.json").is_file():
        return _from_library(str(path), path / "config.json", "local-dir", weights)
    if name in builtin.ARCHITECTURES:
        if weights is None:
            raise TipiError(
                f"{name} comes without weights; give a weights file, or train it with `tipi train`"
            )
        return builtin.load(name, weights)
    if factory.NAME.fullmatch(name):
        return factory.load(name, weights)
    repository = name.removeprefix("hf-hub:")
    if HUB_NAME.fullmatch(repository) and not path.exists():
        return _from_library(repository, _hub_config(repository), "hf-hub", weights)

    from tipi.models import from_timm

    if name in from_timm.names():
        return from_timm.load(name, weights)
    if path.is_dir():
        raise TipiError(f"{name} holds no {folder.RECORD} or config.json; give a model's folder")
    if path.exists():
        raise TipiError(f"{name} is a file; name the architecture, and give this as its weights")
    close = difflib.get_close_matches(name, {*builtin.ARCHITECTURES, *from_timm.names()})
    raise TipiError(
        f"no model or folder is called {name}; "
        + (
            f"did you mean {', '.join(close)}?"
            if close
            else "give a timm name, a Hugging Face repository, a folder or package.module:factory"
        )
    )


def _from_library(name: str, config: Path, timm_source: str, weights: Path | None) -> Pretrained:
    from tipi.models import from_timm, from_transformers

    # transformers writes "architectures", in the plural.
    if "architecture" in folder.read_json(config):
        return from_timm.load(f"{timm_source}:{name}", weights)
    return from_transformers.load(name, weights)


def _hub_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub's errors follow whichever HTTP client it uses
        raise TipiError(
            f"{repository} is not a folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}); check the name, your access to it and the connection"
        ) from error
