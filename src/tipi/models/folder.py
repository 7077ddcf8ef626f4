"""The folder that `tipi train` writes: weights, and a record of how to use them."""

import json
from pathlib import Path
from typing import Any

from tipi.errors import TipiError

RECORD = "tipi.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TipiError(f"{path} is not a JSON object ({error}); restore the file") from error
