"""The 15 common corruptions of Hendrycks and Dietterich (2019), at five severities."""

from tipi.data.corruptions.catalogue import CORRUPTIONS, corrupt, corrupted
from tipi.data.corruptions.level import SEVERITIES

__all__ = ["CORRUPTIONS", "SEVERITIES", "corrupt", "corrupted"]
