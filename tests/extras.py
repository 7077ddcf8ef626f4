"""The extras that cannot be installed on every Python."""

import sys
from importlib.util import find_spec

import pytest


def needs(package):
    """Where a build exists, a missing package is a failure and not a reason to skip."""
    absent = sys.version_info >= (3, 15) and not find_spec(package)
    return pytest.mark.skipif(absent, reason=f"{package} has no build for Python 3.15 yet")
