"""Open a data set by its name or its path."""

from pathlib import Path
from pickle import UnpicklingError

from tipi.common.errors import TipiError
from tipi.common.files import cache_folder
from tipi.data.dataset import Dataset
from tipi.data.labelled import from_array_file, from_folder
from tipi.data.official import OFFICIAL, Wanted

CORRUPTED = ("cifar10-c", "cifar100-c", "imagenet-c")


def open_dataset(
    source: str,
    *,
    root: Path | None = None,
    split: str | None = None,
    corruption: str | None = None,
    severity: int = 5,
    download: bool = False,
) -> Dataset:
    """Open an official set by name, or a labelled folder or .npz by path.

    `root` is the folder that holds an official set's files. Nothing is fetched without `download`.
    `corruption` and `severity` pick among the files of the sets in `CORRUPTED`.
    """
    if corruption is not None and source not in CORRUPTED:
        raise TipiError(f"{source} has no corrupted copies; use one of {', '.join(CORRUPTED)}")
    if source not in OFFICIAL:
        return _open_path(Path(source).expanduser(), split)
    if root is None and Path(source).is_dir():
        raise TipiError(
            f"{source} is both a data set's name and a folder here; write ./{source} for a "
            "labelled folder, or set root for the data set"
        )
    official = OFFICIAL[source]
    split = split or official.splits[0]
    if split not in official.splits:
        raise TipiError(f"{source} has no split {split!r}; choose {' or '.join(official.splits)}")
    root = root.expanduser() if root else cache_folder() / "datasets" / source
    try:
        return official.read(Wanted(root, split, corruption, severity, download))
    except TipiError:
        raise
    except (ValueError, RuntimeError, EOFError, UnpicklingError, AssertionError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]  # the rest is others' advice
        raise TipiError(
            f"the files of {source} in {root} are damaged or incomplete ({cause}); delete them "
            "and download them again"
        ) from error


def _open_path(path: Path, split: str | None) -> Dataset:
    if not path.exists():
        raise TipiError(
            f"{path} was not found; give a labelled folder, an .npz file, or one of "
            f"{', '.join(OFFICIAL)}"
        )
    if split is not None:
        raise TipiError(f"{path} has no splits; leave out {split!r}, and give that part's own path")
    return from_folder(path) if path.is_dir() else from_array_file(path)
