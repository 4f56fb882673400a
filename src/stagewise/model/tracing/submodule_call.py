"""Watches one call of a submodule that is not traced through, for data that enters or leaves by a side door."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stagewise._compat.tracing import unwatched
from stagewise.model.tracing.arguments import form_of, leaves
from stagewise.model.tracing.graph import Step
from stagewise.model.tracing.module_state import attributes, differing
from stagewise.model.tracing.provenance import InnerTensor, Provenance, Source


class MustOpen(Exception):
    """Raised when a worker could not call a submodule by itself, so the forward must be traced through it."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"its submodule '{name}' {why}")
        self.name = name
        self.scopes: list[str] = []  # the submodules that were running


class SubmoduleCall:
    """Sees each operation inside a call, and notes the tensors made, in case the code outside picks them up later."""

    def __init__(self, step: Step, module: nn.Module | None, arguments: Any, provenance: Provenance) -> None:
        """Prepare to watch a call of `module`, which is None for an autograd.Function."""
        self.step, self._provenance = step, provenance
        self._given = Counter(map(id, leaves(arguments)))
        self._modules = list(module.named_modules()) if module is not None else []
        self._state = {id(part) for part in (*module.parameters(), *module.buffers())} if module is not None else set()
        self._calls = Counter[str]()
        self.keeps_state = False

    def run(self, call: Callable[[], Any]) -> Any:
        before = attributes(self._modules)
        with contextlib.ExitStack() as hooks:
            for path, module in self._modules[1:]:
                hooks.enter_context(module.register_forward_hook(functools.partial(self._offer_output, path)))
            result = call()
        after = attributes(self._modules)
        self.keeps_state = bool(differing(before, after))
        for (path, name), value in after.items():
            self._offer(value, ["attribute", path, name])
        return result

    def offer_additions(self, arguments: Any) -> None:
        """Offer the tensors that the call has put into a list or a dict, as blocks that share keys and values do."""
        found = list(leaves(arguments))
        added = {place: inner for place, leaf in enumerate(found) if (inner := self._made_here(leaf))}
        others = Counter(id(leaf) for place, leaf in enumerate(found) if place not in added)
        if not (added and others <= self._given):
            raise MustOpen(self.step.target, "changes a list or a dict that it is given")
        for place, inner in added.items():
            inner.tap = ["argument", "", form_of(arguments), place]

    def _made_here(self, leaf: Any) -> InnerTensor | None:
        inner = self._provenance.inner.get(leaf) if isinstance(leaf, Tensor) else None
        return inner if inner and inner.step is self.step else None

    def _offer_output(self, path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self._offer(output, ["output", path, self._calls[path]])
        self._calls[path] += 1

    def _offer(self, value: Any, where: list[Any]) -> None:
        for place, leaf in enumerate(leaves(value)):
            if (inner := self._made_here(leaf)) and not inner.tap:
                inner.tap = [*where, place]

    def note(self, read: list[Tensor], made: list[Tensor]) -> None:
        provenance = self._provenance
        with unwatched():
            for tensor in read:
                if id(tensor) not in self._given and id(tensor) not in self._state:
                    self._check_origin(tensor)
            source = max(map(provenance.source_of, read), default=Source.SIZES)
            for tensor in made:
                if tensor not in provenance.numbers and not provenance.reference_to_held(tensor):
                    provenance.inner[tensor] = InnerTensor(self.step, source)

    def _check_origin(self, tensor: Tensor) -> None:
        provenance, step = self._provenance, self.step
        reference, inner = provenance.reference_to_held(tensor), provenance.inner.get(tensor)
        if reference and reference[0] == "state" and reference[1] not in step.held:
            step.held.append(reference[1])
        elif tensor in provenance.numbers or (inner and inner.source and inner.step.target != step.target):
            raise MustOpen(step.target, "reads a tensor that is not among its arguments")
