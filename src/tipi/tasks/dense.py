"""One class for each pixel or token."""

from tipi.tasks.classification import Classification
from tipi.tasks.task import TASKS


@TASKS.register
class Dense(Classification):
    name = "dense"
    one_class_per_sample = False
