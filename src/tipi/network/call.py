"""The arguments of one call to the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from tipi.common.errors import TipiError
from tipi.network.trees import map_rows, map_tensors, tensors_in


@dataclass(frozen=True)
class Call:
    x: Tensor
    """The input that methods may perturb, with the batch as its first dimension."""
    keyword: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Take the first argument, or `pixel_values=`, as the input."""
        rest = dict(kwargs)
        if args:
            x, keyword = args[0], None
        else:
            keyword = "pixel_values" if "pixel_values" in rest else next(iter(rest), "")
            x = rest.pop(keyword, None)
        if not isinstance(x, Tensor) or x.ndim == 0:
            raise TipiError(
                f"the input must be a tensor with a batch dimension, not {type(x).__name__}; "
                "pass the batch as the first argument or as pixel_values="
            )
        return cls(x, keyword, args[1:], dict(sorted(rest.items())))

    def __len__(self) -> int:
        return len(self.x)

    @property
    def has_other_tensors(self) -> bool:
        return bool(tensors_in((self.args, self.kwargs)))

    @property
    def divides(self) -> bool:
        """Whether some of its rows surely make a call of their own."""
        return all(
            value.shape[:1] == (len(self),)
            if isinstance(value, Tensor)
            else isinstance(value, int | float | str | None)
            for value in (*self.args, *self.kwargs.values())
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return type(self)(change(self.x), self.keyword, args, kwargs)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.map(lambda t: map_rows(change, t, rows=len(self)))

    def apply(self, model: Callable[..., Any]) -> Any:
        # A model may work on its input in place, and methods pass the same input several times.
        x = self.x.clone()
        if self.keyword is None:
            return model(x, *self.args, **self.kwargs)
        return model(**{self.keyword: x}, **self.kwargs)
