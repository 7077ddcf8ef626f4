"""Imported by the process that cells are forked from, so that each finds tipi's source parsed."""

from tipi.bench.cell import harness_code, method_code
from tipi.methods import METHODS

harness_code()
for kind in METHODS.values():
    method_code(kind)
