"""Source models: loaded by name with their preprocessing, or trained here."""

from tipi.models.load import load_model
from tipi.models.preprocessing import Preprocessing
from tipi.models.pretrained import Pretrained
from tipi.models.training import Training, train
from tipi.models.weights import fingerprint

__all__ = ["Preprocessing", "Pretrained", "Training", "fingerprint", "load_model", "train"]
