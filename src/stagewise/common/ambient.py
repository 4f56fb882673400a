"""Objects that code deep inside a model can find, though the model's own layers would not pass them down."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, Self


class Ambient:
    """While an instance is `in_use`, its class's `current` returns it.

    That holds in all threads, unlike with a context variable, since a GPU's backward pass has a thread of its own.
    """

    _in_use: ClassVar[list[Any]]

    def __init_subclass__(cls) -> None:
        cls._in_use = []

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._in_use.append(self)
        try:
            yield
        finally:
            self._in_use.pop()

    @classmethod
    def is_in_use(cls) -> bool:
        return bool(cls._in_use)

    @classmethod
    def current(cls) -> Self:
        return cls._in_use[-1]
