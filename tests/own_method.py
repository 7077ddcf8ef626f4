"""A user's method, for the commands to find as `own_method:Rolled`."""

from dataclasses import dataclass

from tipi.methods import Method


@dataclass(frozen=True, kw_only=True)
class Rolled(Method):
    """Rolls the input's channels, so that its effect on an answer is plain to see."""

    places: int = 0

    def predict(self, step):
        return self.observe(step, step.x.roll(self.places, 1))

    def export(self, model, state):
        first = next(model.parameters())
        first.data = first.roll(-self.places, 1)
