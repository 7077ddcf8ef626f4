"""The one error that a caller's mistake raises."""

from collections.abc import Callable


class TipiError(ValueError):
    """A mistake in what was given. The message names the cause and the remedy."""


def or_error[**P, R](work: Callable[P, R]) -> Callable[P, R | TipiError]:
    """Return a `TipiError` rather than raise it, so that one bad input need not stop the rest."""

    def attempt(*args: P.args, **kwargs: P.kwargs) -> R | TipiError:
        try:
            return work(*args, **kwargs)
        except TipiError as error:
            return error

    return attempt
