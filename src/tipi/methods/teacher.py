"""A mean teacher (Tarvainen and Valpola, 2017), as CoTTA and RoTTA keep one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from tipi.methods.method import Learner
from tipi.methods.settings import NonNegative
from tipi.methods.step import Step


@dataclass(frozen=True, kw_only=True)
class StudentState:
    student: Tensor
    """The weights that take the gradient steps."""


@dataclass(frozen=True, kw_only=True)
class MeanTeacher(Learner):
    """The teacher's weights are a moving average of the student's.

    The teacher gives the answers, so it is the one that lives in the model and is exported.
    """

    teacher_momentum: NonNegative = 0.001
    """How far the teacher moves toward the student after each step."""

    @contextmanager
    def training_student[State: StudentState](self, step: Step[State]) -> Iterator[None]:
        """Lend the model to the student, then move the teacher toward what it has learned."""
        model = step.network.state
        teacher = model.weights()
        model.assign(step.state.student)
        yield  # after an error, the adapter restores the model
        step.update(student=model.weights())
        model.assign(teacher.lerp(step.state.student, self.teacher_momentum))
