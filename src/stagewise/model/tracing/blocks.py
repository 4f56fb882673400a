"""Decides which submodules are *opened*, that is traced through. All others are called as they are."""

from collections.abc import Sequence

from torch import nn

from stagewise._compat.modules import unsplittable_classes

_LISTS = (nn.ModuleList, nn.Sequential)
_SMALL_DIVISOR = 16  # a submodule with no more than a 16th of the parameters is not worth opening


def ancestors(name: str) -> list[str]:
    """List the submodules that hold this one, outermost first, without the model itself."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


class Openings:
    """The set of opened submodules. It starts with those that hold the blocks, and changes as tracing finds cause."""

    def __init__(self, model: nn.Module, cuts: Sequence[str], stages: int, kept_whole: Sequence[str] = ()) -> None:
        self._modules = dict(model.named_modules())
        self._sizes = {name: sum(part.numel() for part in sub.parameters()) for name, sub in self._modules.items()}
        self._whole = {name for sub in self._modules.values() for name in unsplittable_classes(sub)}
        self._required = {parent for cut in cuts for parent in ancestors(cut)}
        self._closed = set(kept_whole) - self._required  # also those inside which tracing has failed
        self._opened = self._required | {name for name in self._modules if self._holds_blocks(name, stages)}
        self._opened -= self._closed

    def _holds_blocks(self, name: str, stages: int) -> bool:
        module = self._modules[name]
        if type(module).__name__ in self._whole:
            return False
        if not any(isinstance(part, _LISTS) or type(part).__name__ in self._whole for part in module.modules()):
            return False
        # A block that has blocks of its own, as a ResNet's stage does, is opened only if it is too large to balance.
        is_block = isinstance(self._modules.get(name.rpartition(".")[0]), _LISTS)
        divisor = 2 * stages if is_block else max(_SMALL_DIVISOR, 2 * stages)
        is_a_list = type(module) is nn.Sequential and not is_block
        return is_a_list or self._sizes[name] * divisor > self._sizes[""]

    def __contains__(self, name: str) -> bool:
        return name in self._opened

    def open(self, name: str) -> bool:
        """Open a submodule. Return False if it is open already, or must stay closed."""
        if name in self._closed or name in self._opened:
            return False
        self._opened.add(name)
        return True

    def close_innermost(self, scopes: Sequence[str]) -> str | None:
        """Close the innermost open scope and return its name, or None if the user's cuts need all of them open."""
        name = next((name for name in reversed(scopes) if name in self._opened - self._required), None)
        if name is not None:
            self._opened.remove(name)
            self._closed.add(name)
        return name

    def open_largest(self, called: Sequence[str]) -> bool:
        """Open the largest called submodules, for more places to cut. Return False if none can be opened."""
        parents = [name for name in called if name not in self._closed and any(self._modules[name].children())]
        largest = max(map(self._sizes.__getitem__, parents), default=0)
        return bool([name for name in parents if self._sizes[name] == largest and self.open(name)])

    def is_large(self, name: str, stages: int) -> bool:
        return self._sizes[name] * stages > self._sizes[""]
