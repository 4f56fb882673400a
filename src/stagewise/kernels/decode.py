"""Marks the passes of generating, in which the few rows of a decode step go to the kernels in decode.c."""

import contextlib
from collections.abc import Iterator

from stagewise.kernels import native

_is_decoding = False


def is_decoding() -> bool:
    return _is_decoding


@contextlib.contextmanager
def decoding(is_on: bool = True) -> Iterator[None]:
    """Use the kernels in this context, wherever they can be used."""
    global _is_decoding
    before, _is_decoding = _is_decoding, is_on and native.kernel() is not None
    try:
        yield
    finally:
        _is_decoding = before
