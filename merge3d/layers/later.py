"""A tensor that is worked out only when something needs it."""

from collections.abc import Callable

from torch import Tensor


class Later:
    """`nbytes` is what it holds until then."""

    def __init__(self, make: Callable[[], Tensor], nbytes: int) -> None:
        self._source: Callable[[], Tensor] | Tensor = make
        self.nbytes = nbytes

    def then(self, change: Callable[[Tensor], Tensor]) -> "Later":
        return Later(lambda: change(self.get()), self.nbytes)

    def get(self) -> Tensor:
        if not isinstance(self._source, Tensor):
            self._source = self._source()
            self.nbytes = self._source.nbytes
        return self._source


def changed(value: Tensor | Later, change: Callable[[Tensor], Tensor]) -> Tensor | Later:
    return value.then(change) if isinstance(value, Later) else change(value)


def now(value: Tensor | Later | None) -> Tensor:
    assert value is not None
    return value.get() if isinstance(value, Later) else value
