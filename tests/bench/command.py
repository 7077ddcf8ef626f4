"""The command as a process's target, loading no more than the colour model needs."""

from tipi.bench import local
from tipi.cli import app


def run(arguments):
    local.PRELOAD[:] = [local.__name__]
    app(arguments)
