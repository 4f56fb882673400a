"""Probes one layer: whether it mixes samples, in its outputs or its gradients, and whether it keeps state."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.autograd import version_of
from stagewise._compat.modules import has_hooks, is_batch_norm
from stagewise.common.seeding import generator_states, reseed
from stagewise.common.tree import map_tensors, tensors_in
from stagewise.data.layout import Layout
from stagewise.data.microbatches import join
from stagewise.inspection.probe.relations import Counts, is_alike, leaves, relate, unexplained
from stagewise.inspection.probe.stand_ins import StandIns
from stagewise.inspection.probe.state import State, changed_names, much_later, state_of
from stagewise.inspection.probe.trial import Three
from stagewise.model.builder import CPU, BuiltLayer
from stagewise.model.tracing.module_state import Snapshot, same_bytes
from stagewise.pipeline.boundary import StageInput
from stagewise.planning.plan import LayoutNode
from stagewise.training.optim.hooks import hold_hooks

FIRST, SECOND, WHOLE = range(3)
# A ReLU that rounding tips over changes a gradient by more than rounding does.
_GRADIENT_TOLERANCE, _GRADIENT_NOISE = 1e-2, 1e-4
_LARGEST_CHECKED = 1 << 22  # entries of an output whose gradient is followed through a library's own layers
_LIBRARIES = ("torch.", "transformers.", "peft.", "stagewise.")


@dataclass
class LayerFindings:
    """What probing one layer found. Each cause is a sentence that names the layer, or None."""

    outputs: Three
    layout: Layout
    mixing: str | None = None  # it matters only if the loss depends on it
    certain_cause: str | None = None
    changed_inputs: list[Tensor] = field(default_factory=list)
    changed_parameters: list[nn.Parameter] = field(default_factory=list)
    changes_buffers: bool = False


class LayerProbe:
    """Runs a built layer on both pieces at once, and then, from the same state, on one after the other."""

    def __init__(self, built: BuiltLayer, model_name: str, shake: bool) -> None:
        self._built, self._module = built, built.module
        self._name = f"The forward of {model_name}" if built.layer.begins_forward else f"Layer '{built.layer.name}'"
        self._stand_ins = StandIns(built.module, shake)
        self.has_drawn = False  # from the generators of Python, numpy or torch
        hold_hooks(built.module.parameters())

    def probe(self, inputs: Three, counts: Counts, training: bool) -> LayerFindings:
        self._module.train(training)
        self._inputs, self._counts, layout_in = inputs, counts, relate(inputs, counts)
        self._snapshot = Snapshot(self._module)
        self._values = [param.data.clone() for param in self._stand_ins.parameters]
        versions = [(tensor, version_of(tensor)) for tensor in tensors_in(inputs[WHOLE])]
        before, (whole, into_whole) = state_of(self._module), self._run(WHOLE)
        state, touched = state_of(self._module), [value for value, version in versions if version_of(value) != version]
        moved = zip(self._stand_ins.parameters, self._values, strict=True)
        changed = [param for param, value in moved if not same_bytes(param, value)]
        rewritten = self._stand_ins.rewritten()
        self._restore()
        first, into_first = self._run(FIRST)
        halfway, (second, into_second) = state_of(self._module), self._run(SECOND)
        found = LayerFindings((first, second, whole), relate((first, second, whole), counts))
        found.changed_inputs = touched
        found.changed_parameters = changed + rewritten
        after_pieces = state_of(self._module)
        saved_buffers = dict(self._module.named_buffers()).keys() & self._module.state_dict(keep_vars=True).keys()
        found.changes_buffers = not saved_buffers.isdisjoint(changed_names(before, after_pieces))
        backward = self._backward_cause(found, layout_in, [into_first, into_second, into_whole]) if training else None
        kept = self._state_that_matters(before, state, halfway, after_pieces) or self._large_state(rewritten)
        found.certain_cause = self._state_cause(kept) if kept else backward
        if unexplained(found.outputs, found.layout) and not unexplained(inputs, layout_in):
            found.mixing = self._mixing_cause(found.outputs)
        self._restore()
        return found

    def _run(self, which: int) -> tuple[list[Any], dict[int, StageInput]]:
        """Return the outputs and, by the id of each input, the `StageInput` that catches its gradient."""
        entries: dict[int, StageInput] = {}
        entered: dict[int, Tensor] = {}

        def enter(tensor: Tensor) -> Tensor:
            if id(tensor) not in entries:
                entries[id(tensor)] = StageInput(tensor, CPU)
                entered[id(tensor)] = entries[id(tensor)].take()
            return entered[id(tensor)]

        reseed("probe")
        with self._stand_ins.in_use():
            outputs = list(self._built.call(*map_tensors(enter, self._inputs[which])))
        self.has_drawn |= len(generator_states(CPU)) > 1
        return outputs, entries

    def _restore(self) -> None:
        self._snapshot.restore()
        for parameter, value in zip(self._stand_ins.parameters, self._values, strict=True):
            parameter.data.copy_(value)

    def _state_cause(self, name: str) -> str:
        if is_batch_norm(self._module.get_submodule(owner := name.rpartition(".")[0])):
            return _batch_norm(owner)
        return f"{self._name} changes {name} at each call, and it is called once for each micro-batch"

    def _large_state(self, rewritten: list[nn.Parameter]) -> str | None:
        """Name a large parameter that was written to. Values are not compared; only `max_norm` is known harmless."""
        for name, parameter in self._module.named_parameters():
            owner = self._module.get_submodule(name.rpartition(".")[0])
            if any(parameter is written for written in rewritten) and not getattr(owner, "max_norm", None):
                return name
        return None

    def _state_that_matters(self, before: State, after_whole: State, halfway: State, after_pieces: State) -> str | None:
        """Return the name of state that is saved with other values after the pieces, or that later outputs read."""
        saved, changed = self._module.state_dict(keep_vars=True), changed_names(before, after_pieces)
        differing = [
            name
            for name in dict.fromkeys([*changed, *changed_names(before, after_whole)])
            if not _changed_alike(before.get(name), after_pieces.get(name), after_whole.get(name))
        ]
        if name := next((name for name in differing if name in saved), None):
            return name
        if differing and self._shows_in_the_next_call():
            return differing[0]
        moving = [name for name in changed_names(halfway, after_pieces) if name in changed_names(before, halfway)]
        return next((name for name in moving if self._shows_much_later(name, before, after_pieces)), None)

    def _shows_in_the_next_call(self) -> bool:
        after_pieces = self._run(FIRST)[0]
        self._restore()
        self._run(WHOLE)
        return not is_alike(after_pieces, self._run(FIRST)[0])

    def _shows_much_later(self, name: str, before: State, after: State) -> bool:
        """Tell whether the state, extrapolated, changes an output. A counter or a slow average may take many steps."""
        path, _, attribute = name.rpartition(".")
        owner = self._module.get_submodule(path)
        self._restore()
        if (later := much_later(getattr(owner, attribute, None), before.get(name), after[name])) is None:
            return False
        expected = self._run(FIRST)[0]
        self._restore()
        setattr(owner, attribute, later)
        try:
            return not is_alike(self._run(FIRST)[0], expected)
        except Exception:  # the failure shows that the layer reads it
            return True

    def _mixing_cause(self, outputs: Three) -> str:
        """Return a cause that names the first submodule whose inputs fit a relation and whose outputs do not."""
        calls: list[dict[str, Any]] = []
        for which in (FIRST, SECOND, WHOLE):
            self._restore()
            with self._watching() as seen:
                self._run(which)
            calls.append(seen)
        for name in [name for name in calls[WHOLE] if name in calls[FIRST] and name in calls[SECOND]]:
            taken, given = ((calls[0][name][side], calls[1][name][side], calls[2][name][side]) for side in range(2))
            if self._is_unexplained(given) and not self._is_unexplained(taken):
                if is_batch_norm(self._module.get_submodule(name)):
                    return _batch_norm(name)
                return f"Layer '{name}' {_MIXES}"
        self._restore()
        if not self._is_unexplained((outputs[FIRST], self._run(SECOND)[0], outputs[WHOLE])):
            return f"{self._name} keeps state from one call to the next, and it is called once for each micro-batch"
        is_traced = not self._built.runs_only_its_modules and not self._built.layer.begins_forward
        return f"{self._name}{', with the code just after it,' * is_traced} {_MIXES}"

    def _is_unexplained(self, values: Three) -> bool:
        return bool(unexplained(values, relate(values, self._counts)))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[dict[str, Any]]:
        seen: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            for name, module in self._module.named_modules():

                def note(_: Any, args: Any, kwargs: Any, output: Any, name: str = name) -> None:
                    seen.setdefault(name, map_tensors(lambda tensor: tensor.detach().clone(), ([args, kwargs], output)))

                if name and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
            yield seen

    def _backward_cause(self, found: LayerFindings, layout_in: Layout, runs: list[dict[int, StageInput]]) -> str | None:
        is_large = any(tensor.numel() > _LARGEST_CHECKED for tensor in tensors_in(found.outputs[WHOLE]))
        if is_large and all(map(_has_a_known_backward, self._module.modules())):
            return None
        try:
            adds_up = self._gradients_add_up(found, layout_in, runs)
        except RuntimeError as error:  # as when the layer has changed what an earlier call saved
            print(f"{self._name} failed in its backward pass: {error}")
            return f"{self._name} failed in its backward pass when it was tried on several micro-batches"
        return None if adds_up else f"{self._name} has a backward pass that mixes the samples of a batch"

    def _gradients_add_up(self, found: LayerFindings, layout_in: Layout, runs: list[dict[int, StageInput]]) -> bool:
        parts = [(part, relation) for part, relation in leaves(found.outputs, found.layout) if relation]
        trained, gradients = self._stand_ins.trained, []
        for which in (FIRST, SECOND, WHOLE):
            terms = [self._objective(part[which], relation, which) for part, relation in parts]
            torch.autograd.backward([term for of_part in terms for term in of_part])
            gradients.append(
                [torch.zeros_like(param) if param.grad is None else param.grad.to_dense() for param in trained]
            )
            for param in trained:
                param.grad = None
        pairs = [(first + second, whole) for first, second, whole in zip(*gradients, strict=True)]
        for inputs, relation in leaves(self._inputs, layout_in):
            if relation and relation[0] == "axis":
                caught = [run[id(tensor)].gradients[0] for run, tensor in zip(runs, inputs, strict=True)]
                if all(gradient is not None for gradient in caught):
                    pairs.append((join(caught[:2], self._counts, relation), caught[2]))
        floor = _GRADIENT_NOISE * max((float(whole.norm()) for _, whole in pairs), default=0.0)
        tolerance = _GRADIENT_TOLERANCE * (10 if any(whole.element_size() < 4 for _, whole in pairs) else 1)
        return not any((pieces - whole).norm() > tolerance * whole.norm() + floor for pieces, whole in pairs)

    def _objective(self, value: Any, relation: LayoutNode, which: int) -> list[Tensor]:
        """Return scalars whose sum over the two pieces equals their sum for the whole."""
        tensors = [part.abs() if part.is_complex() else part for part in tensors_in(value) if part.requires_grad]
        if relation[0] in ("axis", "items"):
            return [(part + part.clamp(-3, 3) ** 3).sum() for part in tensors]
        counts = self._counts[relation[1] if relation[0] == "mean" else ""]
        return [
            part.sum() * (1 if which == WHOLE or relation[0] == "sum" else counts[which] / sum(counts))
            for part in tensors
        ]


_MIXES = "gives values that depend on which samples are in a batch together"


def _batch_norm(name: str) -> str:
    return f"BatchNorm (first in '{name}') takes its statistics from each micro-batch"


def _has_a_known_backward(module: nn.Module) -> bool:
    is_a_librarys = type(module).__module__.startswith(_LIBRARIES)
    return is_a_librarys and not (has_hooks(module) or getattr(module, "scale_grad_by_freq", False))


def _changed_alike(before: Any, one: Any, other: Any) -> bool:
    """Compare two changes from `before`, since a slow average moves by less than the tolerance for its values."""
    values = before, one, other
    forms = {(value.dtype, value.shape) if isinstance(value, Tensor) else None for value in values}
    if len(forms) > 1 or None in forms or not (before.is_floating_point() and before.element_size() > 1):
        return is_alike(one, other)
    start = before.nan_to_num(0.0, 0.0, 0.0)
    return is_alike(one - start, other - start)
