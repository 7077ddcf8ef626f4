"""Open a data set by its name or its path."""

from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError

from tipi.common.errors import TipiError
from tipi.common.files import cache_folder
from tipi.data.dataset import Dataset
from tipi.data.images import quiet
from tipi.data.labelled import from_array_file, from_folder
from tipi.data.levels import check_bit_depth
from tipi.data.official import OFFICIAL, DatasetPart

CORRUPTED = ("cifar10-c", "cifar100-c", "imagenet-c")


def open_dataset(
    source: str,
    *,
    root: Path | None = None,
    split: str | None = None,
    corruption: str | None = None,
    severity: int = 5,
    download: bool = False,
    bit_depth: int | None = None,
    note: Callable[[str], None] = quiet,
) -> Dataset:
    """Open an official set by name, or a labelled folder or .npz by path.

    `root` is the folder that holds an official set's files. Nothing is fetched without `download`.
    `corruption` and `severity` pick among the files of the sets in `CORRUPTED`.
    `bit_depth` is how many bits are in use in 16-bit files that do not say, such as 12.
    `note` hears of files that are not images, and of rows of `labels.csv` that name no image.
    """
    check_bit_depth(bit_depth)
    if corruption is not None and source not in CORRUPTED:
        raise TipiError(f"{source} has no corrupted copies; use one of {', '.join(CORRUPTED)}")
    if source not in OFFICIAL:
        return _open_path(Path(source).expanduser(), split, bit_depth, note)
    if bit_depth is not None:
        raise TipiError(f"{source} has 8-bit images; leave out the bit depth")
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
        return official.read(DatasetPart(root, split, corruption, severity, download))
    except TipiError:
        raise
    except (ValueError, RuntimeError, EOFError, UnpicklingError, AssertionError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]  # the rest is others' advice
        raise TipiError(
            f"the files of {source} in {root} are damaged or incomplete ({cause}); delete them "
            "and download them again"
        ) from error


def _open_path(
    path: Path, split: str | None, bit_depth: int | None, note: Callable[[str], None]
) -> Dataset:
    if not path.exists():
        raise TipiError(
            f"{path} was not found; give a labelled folder, an .npz file, or one of "
            f"{', '.join(OFFICIAL)}"
        )
    if split is not None:
        raise TipiError(f"{path} has no splits; leave out {split!r}, and give that part's own path")
    if path.is_dir():
        return from_folder(path, bit_depth=bit_depth, note=note)
    return from_array_file(path, bit_depth=bit_depth)
