"""Runs a layer so that only its inputs are kept, and the rest is computed again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewise._compat.modules import buffers_of
from stagewise.common.tree import map_tensors
from stagewise.pipeline.spill import Tape

Entry = tuple[dict[str, Any], str, Any]  # a module's table, a name in it, and the value before the first pass


def call_recomputing(
    run: Callable[[Sequence[Any]], Any], module: nn.Module, inputs: Sequence[Any], tape: Tape | None = None
) -> Any:
    """Call `run` under activation checkpointing. It must reseed, so that both passes draw the same numbers."""
    # Copies, since the layer may change its inputs and its buffers in place.
    kept = map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), inputs)
    buffers = _buffers(module)
    attributes, first = _attributes(module), [inputs]

    def once_or_again() -> Any:
        if first:
            with tape.recording() if tape else contextlib.nullcontext():
                return run(first.pop())
        earlier = [*((table, name, buffer.clone()) for table, name, buffer in buffers), *attributes]
        with _rewound(earlier), tape.playing() if tape else contextlib.nullcontext():
            return run(map_tensors(Tensor.clone, kept))

    return checkpoint(once_or_again, use_reentrant=False, preserve_rng_state=False)


def _buffers(module: nn.Module) -> list[Entry]:
    tables = map(buffers_of, module.modules())
    return [(table, name, buffer.clone()) for table in tables for name, buffer in table.items() if buffer is not None]


def _attributes(module: nn.Module) -> list[Entry]:
    """Return the numbers, lists and plain tensors that a forward pass may change, such as a count of calls."""
    return [
        (vars(owner), name, value.copy() if type(value) is list else value)
        for owner in module.modules()
        for name, value in vars(owner).items()
        if type(value) in (int, float, bool, list, Tensor)
    ]


@contextlib.contextmanager
def _rewound(entries: list[Entry]) -> Iterator[None]:
    """Give the second pass the values that the first saw, and drop its updates, as of BatchNorm's statistics."""
    real = [(table, name, table.get(name)) for table, name, _ in entries]
    for table, name, earlier in entries:
        table[name] = earlier
    try:
        yield
    finally:
        for table, name, value in real:
            table[name] = value
