"""What modules hold outside their parameters, and whether a call has changed it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stagewise._compat.autograd import version_of
from stagewise._compat.modules import buffers_of, forward_hooks_of, own_attributes

PYTHON_RANDOM = "Python's or numpy's random state"
_COMPARED_BYTES = 1 << 20
Named = Iterable[tuple[str, nn.Module]]


def attributes(modules: Named) -> dict[tuple[str, str], Any]:
    """Return the modules' attributes and buffers, keyed by the module's name and the attribute's."""
    return {
        (path, name): value
        for path, module in modules
        for name, value in (own_attributes(module) | buffers_of(module)).items()
    }


def differing(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    """List the keys whose values are neither the same object as before nor an equal number or string."""

    def is_same(old: Any, new: Any) -> bool:
        return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)

    return [key for key, value in after.items() if key not in before or not is_same(before[key], value)]


def hook_count(module: nn.Module) -> int:
    """Count the forward hooks, except those that transformers adds on the first call, which only observe."""
    hooks = [hook for part in module.modules() for hook in forward_hooks_of(part)]
    return sum(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


class BufferWatch:
    """Tells which of a module's buffers are changed in place. BatchNorm does that without raising their versions."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [
            (buffer, version_of(buffer), buffer.detach().clone() if _is_small(buffer) else None)
            for buffer in module.buffers()
        ]

    def changed(self) -> list[torch.Tensor]:
        return [
            buffer
            for buffer, version, value in self._before
            if version_of(buffer) != version or (value is not None and not same_bytes(buffer, value))
        ]

    def undo(self) -> None:
        for buffer, _, value in self._before:
            if value is not None and value.shape == buffer.shape:
                buffer.data.copy_(value)


def _is_small(buffer: torch.Tensor) -> bool:
    return buffer.layout == torch.strided and not buffer.is_meta and buffer.nbytes <= _COMPARED_BYTES


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in (one, other)))


class Snapshot:
    """Puts a model's attributes and small buffers back, so that a trace starts from what a worker will have built."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [(table, dict(table)) for part in model.modules() for table in (vars(part), buffers_of(part))]
        self._buffers = BufferWatch(model)

    def restore(self) -> None:
        for table, content in self._tables:
            # Without these flags, transformers would add its hooks a second time.
            kept = {name: value for name, value in table.items() if name.endswith("_hooks_installed")}
            table.clear()
            table.update(content | kept)
        self._buffers.undo()
