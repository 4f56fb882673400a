"""Compiles and calls the kernels in C, which multiply fp32 rows with a weight in its compact format.

torch has no such product, so it needs a pass of its own to widen each tile of the weight. The kernels need Linux, AVX2
and a C compiler. Without one of them, torch's products run.
"""

import ctypes
import functools
import math
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import StagewiseError
from stagewise.storage.cache import cached

_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.int8: 2, torch.uint8: 3, torch.float32: 4}  # as in weight.h
MOST_ROWS = 64  # of a decode step; beyond this, a product is bound by arithmetic, which blocked.c does better
_WIDEST, _HIGHEST_RANK = 1 << 15, 512  # in a decode step, a tile and the output of LoRA's A lie on a thread's stack
_PLAIN = (Tensor, torch.nn.Parameter)
_ARGUMENTS = {  # pointer, int or float
    "project": "pppii",
    "add_lora": "pppippif",
    "normalize": "pppiiff",
    "attend": "pi",
    "blocked": "pppiiiii",
}
_FOLDER = Path(__file__).parent
_COMPILE = ("cc", "-O2", "-mavx2", "-mfma", "-mf16c", "-shared", "-fPIC")


class _Weight(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("format", "height", "width")),
        *((name, ctypes.c_void_p) for name in ("values", "scales", "levels")),
        ("rounding", ctypes.c_int64),
    ]


class NativeWeight:
    """One weight as the kernels read it. `parts` are its values, and the scales and levels of a quantized one."""

    def __init__(self, shape: tuple[int, int], *parts: Tensor, rounded_to: torch.dtype = torch.float32) -> None:
        (self._height, self._width), self._parts, dtype = shape, parts, parts[0].dtype
        is_compact = dtype in _FORMATS and dtype is not torch.float32 and rounded_to in _FORMATS
        fits = self._height >= 4 and self._width % (64 if dtype is torch.uint8 else 8) == 0
        self._weight = None
        if is_compact and fits and all(part.is_cpu and part.is_contiguous() for part in parts):
            weight = _Weight(_FORMATS[dtype], *shape, *map(Tensor.data_ptr, parts), rounding=_FORMATS[rounded_to])
            self._weight = ctypes.byref(weight)

    def decode(self, input: Tensor, lora: tuple[Tensor, Tensor, float] | None = None) -> Tensor | None:
        """Return `input @ weight.T` with LoRA's term for a few rows, or None if this is no case for the kernel."""
        *leading, width = input.shape
        count = math.prod(leading)
        is_few = 0 < count <= MOST_ROWS and width == self._width <= _WIDEST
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

    def multiply(self, rows: Tensor, transposes: bool, total: Tensor | None = None) -> Tensor | None:
        """Return `rows @ weight`, or `rows @ weight.T`, added to any `total` in place. None leaves it to torch."""
        depth, columns = (self._width, self._height) if transposes else (self._height, self._width)
        is_plain = type(rows) in _PLAIN and rows.dtype is torch.float32 and rows.is_cpu and rows.shape[1] == depth
        is_addable = total is None or (is_readable(total) and total.shape == (len(rows), columns))
        if not (self._weight and is_plain and is_addable and (library := kernel())):
            return None
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        output = rows.new_empty(len(rows), columns) if total is None else total
        operands = self._weight, rows.data_ptr(), output.data_ptr(), len(rows), rows.stride(0)
        library.blocked(*operands, transposes, total is not None, torch.get_num_threads())
        return output


def is_readable(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()


@functools.cache
def kernel() -> Any:
    """Return the compiled library, or None if this host cannot have it."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        parallel = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")).GOMP_parallel
        key = "kernels in C", _COMPILE, [file.read_text() for file in sorted(_FOLDER.glob("*.[ch]"))]
        library = cached(key, _compile, lambda folder: ctypes.CDLL(f"{folder}/kernels.so"))
    except (OSError, AttributeError, subprocess.CalledProcessError, StagewiseError) as error:
        print(f"The kernels in C are not available: {error}")
        return None
    ctypes.c_void_p.in_dll(library, "parallel").value = ctypes.cast(parallel, ctypes.c_void_p).value
    kinds: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = [kinds[letter] for letter in arguments]
    return library


def _compile(folder: Path) -> None:
    subprocess.run([*_COMPILE, *sorted(_FOLDER.glob("*.c")), "-o", folder / "kernels.so", "-lm"], check=True)
