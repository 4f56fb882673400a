"""Compiles and calls decode.c, the kernels for the few rows of a decode step.

torch has no product of fp32 rows and compact weights, and widening a tile in memory takes several times as long as
reading it. The kernel needs Linux, AVX2 and a C compiler. Without one of them, the usual products run.
"""

import contextlib
import ctypes
import functools
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import StagewiseError
from stagewise.storage.cache import cached

FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.int8: 2, torch.uint8: 3}  # as in decode.c; bytes hold NF4
MOST_ROWS = 64  # beyond this, a product is bound by arithmetic, which the usual kernels do better
_WIDEST, _HIGHEST_RANK = 1 << 15, 512  # a tile, and the output of LoRA's A, lie on a thread's stack
_PLAIN = (Tensor, torch.nn.Parameter)
_ARGUMENTS = {"project": "pppii", "add_lora": "pppippif", "normalize": "pppiiff", "attend": "pi"}  # pointer, int, float
_SOURCE = Path(__file__).with_name("decode.c")
_COMPILE = ("cc", "-O2", "-mavx2", "-mfma", "-mf16c", "-shared", "-fPIC")
_is_decoding = False


class _Weight(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("format", "height", "width")),
        *((name, ctypes.c_void_p) for name in ("values", "scales", "levels")),
    ]


class DecodeProduct:
    """One weight as the kernel reads it. `parts` are its values, and the scales and levels of a quantized one."""

    def __init__(self, shape: tuple[int, int], *parts: Tensor) -> None:
        (self._height, self._width), self._parts, values, width = shape, parts, parts[0], shape[1]
        step = 64 if values.dtype is torch.uint8 else 8
        is_known = values.dtype in FORMATS and all(part.is_cpu and part.is_contiguous() for part in parts)
        self._weight = None
        fits = self._height >= 4 and width % step == 0 and width <= _WIDEST
        if is_known and fits:
            self._weight = ctypes.byref(_Weight(FORMATS[values.dtype], *shape, *map(Tensor.data_ptr, parts)))

    def __call__(self, input: Tensor, lora: tuple[Tensor, Tensor, float] | None = None) -> Tensor | None:
        """Return `input @ weight.T` with LoRA's term, or None if this is no case for the kernel."""
        *leading, width = input.shape
        count = math.prod(leading)
        is_few = 0 < count <= MOST_ROWS and width == self._width
        if not (self._weight and is_few and is_readable(input)) or (lora and not self._takes(*lora[:2])):
            return None
        output, library = input.new_empty((*leading, self._height)), kernel()
        operands = self._weight, input.data_ptr(), output.data_ptr(), count
        library.project(*operands, torch.get_num_threads())
        if lora:
            library.add_lora(*operands, lora[0].data_ptr(), lora[1].data_ptr(), lora[0].shape[0], lora[2])
        return output

    def _takes(self, down: Tensor, up: Tensor) -> bool:
        rank, width = down.shape
        fits = width == self._width and up.shape == (self._height, rank) and rank <= _HIGHEST_RANK
        return fits and not (rank % 8 or self._height % 4) and is_readable(down) and is_readable(up)


def is_readable(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()


def is_decoding() -> bool:
    return _is_decoding


@contextlib.contextmanager
def decoding(is_on: bool = True) -> Iterator[None]:
    """Use the kernel in this context, wherever it can be used."""
    global _is_decoding
    before, _is_decoding = _is_decoding, is_on and kernel() is not None
    try:
        yield
    finally:
        _is_decoding = before


@functools.cache
def kernel() -> Any:
    """Return the compiled library, or None if this host cannot have it."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        parallel = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")).GOMP_parallel
        library = cached(("decode", _COMPILE, _SOURCE.read_text()), _compile, lambda at: ctypes.CDLL(f"{at}/decode.so"))
    except (OSError, AttributeError, subprocess.CalledProcessError, StagewiseError) as error:
        print(f"The decode kernel is not available: {error}")
        return None
    ctypes.c_void_p.in_dll(library, "parallel").value = ctypes.cast(parallel, ctypes.c_void_p).value
    kinds: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = [kinds[letter] for letter in arguments]
    return library


def _compile(folder: Path) -> None:
    subprocess.run([*_COMPILE, _SOURCE, "-o", folder / "decode.so", "-lm"], check=True)
