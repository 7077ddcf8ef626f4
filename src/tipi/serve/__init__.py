"""Adapting streams behind HTTP, for `tipi serve`."""
