"""RMSNorm and attention of a decode step, each as one call of decode.c.

For a few rows, torch takes longer to start each of their dozen operations than to compute all of them.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.modules import has_hooks, parameters_of
from stagewise.kernels.decode import is_decoding
from stagewise.kernels.native import MOST_ROWS, is_readable, kernel

_FEWEST_POSITIONS, _MOST_SCORES = 4, 1 << 15  # a group of heads' scores lie on a thread's stack
_ATTENTION = struct.Struct("20qdq")  # as in decode.c


def route_norms(holder: nn.Module) -> None:
    """Send each RMSNorm to the kernel while decoding. Families differ in it, so each module is tried first."""
    for module in holder.modules():
        if type(module).__name__.endswith("RMSNorm") and "forward" not in vars(module) and not has_hooks(module):
            eps: Any = getattr(module, "variance_epsilon", getattr(module, "eps", None))
            forwards = (functools.partial(_normalize, module, offset, eps) for offset in (0.0, 1.0))
            if isinstance(eps, float) and (forward := next(filter(_is_the_same, forwards), None)):
                vars(module)["forward"] = forward


def _is_the_same(forward: "functools.partial[Tensor]") -> bool:
    module = forward.args[0]
    if list(parameters_of(module)) != ["weight"] or any(module.children()) or not is_readable(module.weight):
        return False
    # The small row shows where eps goes, and the offset would show a mean that is subtracted.
    rows = (torch.arange(module.weight.numel()).float().sin() + 0.5) * torch.tensor([[1.0], [1e-3]])
    try:
        return torch.allclose(forward(rows), type(module).forward(module, rows), rtol=1e-5, atol=1e-7)
    except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments
        return False


def _normalize(module: Any, offset: float, eps: float, *args: Any, **kwargs: Any) -> Tensor:
    if is_decoding() and len(args) == 1 and not kwargs and is_readable(input := args[0]):
        weight: Any = parameters_of(module)["weight"]
        width, entries = input.shape[-1], input.numel()
        if is_readable(weight) and weight.shape == (width,) and width % 8 == 0 and 0 < entries <= MOST_ROWS << 14:
            output = torch.empty_like(input)
            kernel().normalize(
                input.data_ptr(), weight.data_ptr(), output.data_ptr(), entries // width, width, offset, eps
            )
            return output
    return type(module).forward(module, *args, **kwargs)


def decode_attention(
    parts: Sequence[Tensor],
    held: Sequence[Tensor],
    places: tuple[tuple[int, int], ...],
    window: int,
    scale: float | None,
) -> Tensor | None:
    """Cache one new token at each position and slot of `places`, and attend. Return None if the kernel cannot.

    `parts` are the queries, keys and values, as [1, heads, tokens, width], and `held` the cache's keys and values.
    """
    if not is_decoding() or torch.is_autocast_enabled("cpu") or not all(map(is_readable, held)):
        return None
    (_, heads, room, key_width), value_width, groups = held[0].shape, held[1].shape[3], parts[0].shape[1]
    groups //= heads
    table, shortest, longest = _table(places, window)
    fits = (
        shortest >= _FEWEST_POSITIONS and groups * longest <= _MOST_SCORES and not (key_width % 8 or value_width % 32)
    )
    fields: list[int] = []
    for part in parts:
        _, of_head, of_token, of_entry = part.stride()
        fits = fits and of_entry == 1 and part.dtype is torch.float32
        fields += part.data_ptr(), of_head, of_token
    if not fits:
        return None
    output = held[0].new_empty((1, len(places), heads * groups, value_width))
    fields += held[0].data_ptr(), held[1].data_ptr(), output.data_ptr(), ctypes.addressof(table)
    fields += len(places), heads, groups, room, key_width, value_width, window
    packed = _ATTENTION.pack(*fields, key_width**-0.5 if scale is None else scale, 0)
    kernel().attend(ctypes.create_string_buffer(packed), torch.get_num_threads())
    return output


@functools.lru_cache(maxsize=2)
def _table(places: tuple[tuple[int, int], ...], window: int) -> tuple[Any, int, int]:
    """Return the places as a C array, and the fewest and the most positions that a sequence sees."""
    seen = [min(position + 1, window or position + 1) for position, _ in places]
    return (ctypes.c_int64 * (2 * len(places)))(*(number for place in places for number in place)), min(seen), max(seen)
