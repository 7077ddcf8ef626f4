"""The default method: an input filter, and as much of the statistics as the classes allow."""

from tipi.methods.stream.method import TipiStream

__all__ = ["TipiStream"]
