"""The one error that a caller's mistake raises."""


class TipiError(ValueError):
    """A mistake in what was given. The message names the cause and the remedy."""
