"""Source models: loaded by name with their preprocessing, or trained here."""

from tipi.models.load import load_model
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.weights import fingerprint

__all__ = ["Preprocessing", "Pretrained", "fingerprint", "load_model"]
