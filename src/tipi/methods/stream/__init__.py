"""The default method: TIPI's loss inside a design that holds on any stream."""

from tipi.methods.stream.method import TipiStream

__all__ = ["TipiStream"]
