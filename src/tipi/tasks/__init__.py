"""The tasks. Each says what a model's scores stand for, and importing it here registers it."""

from tipi.tasks.classification import Classification as Classification
from tipi.tasks.dense import Dense as Dense
from tipi.tasks.multilabel import Multilabel as Multilabel
from tipi.tasks.regression import Regression as Regression
from tipi.tasks.task import TASKS as TASKS
from tipi.tasks.task import Task as Task
