"""The 15 common corruptions of Hendrycks and Dietterich (2019), and four camera faults."""

from tipi.data.corruptions.catalogue import CAMERA_FAULTS, CORRUPTIONS, corrupt, corrupted
from tipi.data.corruptions.level import SEVERITIES

__all__ = ["CAMERA_FAULTS", "CORRUPTIONS", "SEVERITIES", "corrupt", "corrupted"]
