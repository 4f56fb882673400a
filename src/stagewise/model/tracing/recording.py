"""Writes the steps that the tracer intercepts into a graph, and numbers the values between them."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat import tracing as hooks
from stagewise.common.tracebacks import user_frames
from stagewise.common.tree import dtype_name
from stagewise.model.tracing import scalars
from stagewise.model.tracing.arguments import Unwritable, form_of, is_followed, leaves, map_leaves, write
from stagewise.model.tracing.graph import Graph, Step, Uncuttable
from stagewise.model.tracing.provenance import Provenance, Source
from stagewise.model.tracing.scalars import Scalar
from stagewise.model.tracing.submodule_call import MustOpen, SubmoduleCall

IN_PLACE = "Keep the value in a buffer, and change that in place, as with copy_() or += under torch.no_grad()"
_MOST_FRAMES = 3


class Recording:
    def __init__(self, model: nn.Module, left_over: Any, hashes_sizes: bool) -> None:
        """Start an empty graph. `left_over` has the tensors of earlier traces, which a forward must not read again."""
        self.provenance = Provenance(model)
        self.scopes: list[str] = []
        self.call: SubmoduleCall | None = None  # the block that runs now, inside which no step is noted
        self.writes: defaultdict[int, list[object]] = defaultdict(list)  # by a step's id: memory, or a submodule
        self.tapped: defaultdict[int, list[Tensor]] = defaultdict(list)  # by a step's id: its tapped tensors
        self._left_over, self._hashes_sizes = left_over, hashes_sizes
        self._steps: list[list[Step]] = [[]]  # each with the reads of its results' sizes
        self._made_in: dict[int, list[Step]] = {}
        self._when: list[tuple[int, bool]] = []
        self._ambient = _modes()

    def add_inputs(self, inputs: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self._made_in[self.provenance.add(Source.DATA, tensor)] = self._steps[0]

    def branch(self, condition: Tensor, holds: bool) -> contextlib.AbstractContextManager[object]:
        """Return a context whose recorded steps run only if `condition` equals `holds`."""
        return hooks.patched(self, "_when", [*self._when, (self.provenance.numbers[condition], holds)])

    def finish(self, output: Any) -> Graph:
        """Return the graph, without the reads of sizes that nothing uses."""
        try:
            last = self.step("function", "", output)
        except Unwritable as why:
            raise Uncuttable(f"its output cannot be sent on: {why}", "", "Return tensors in tuples or dicts") from None
        steps, used = [], set(last.reads)
        for step in reversed([step for group in self._steps for step in group]):
            if step.computes or step.kind == "guard" or used.intersection(step.results):
                steps.append(step)
                used.update(step.reads)
        return Graph(steps[::-1], last.arguments, last.reads, last.held)

    # Python's numbers.

    def compute(self, path: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.number(*self._on_scalars(path, function, arguments))

    def decide(self, path: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.guard(*self._on_scalars(path, function, arguments))

    def hash_of(self, scalar: Scalar) -> int:
        if not self._hashes_sizes:
            raise TypeError("a size that may change is not hashable")  # libraries such as einops then do without
        return hash(self.decide("operator:pos", lambda value: value, scalar))

    def _on_scalars(self, path: str, function: Callable[..., Any], arguments: Any) -> tuple[Step, Any, Source]:
        if self.call:
            raise MustOpen(self.call.step.target, "reads a size that is not among its arguments")
        step, source = self.step("function", path, (arguments, {})), max(self.sources(arguments))
        step.computes = False
        self.add(step, [], source)
        return step, function(*map(scalars.plain, arguments)), source

    def guard(self, step: Step, result: Any, source: Source) -> Any:
        """Record a guard and return the plain result, which each micro-batch must then give too."""
        if source is Source.CHANCE:
            fix = "Turn layer drop off (in transformers, with +model.config.layerdrop=0), or choose with torch.where"
            raise Uncuttable("it decides by chance what to run, as layer drop does", user_lines(), fix)
        if source is Source.DATA and not _is_an_assertion():
            fix = "Choose with torch.where or torch.cond"
            raise Uncuttable("what it does depends on the values in a tensor", user_lines(), fix)
        step.form, step.results = "whole", [self.provenance.add(source)]
        guard = Step(
            "guard", "", result, [*step.results], scopes=step.scopes, lines=user_lines(), when=step.when, computes=False
        )
        self._steps.append([guard])
        return result

    # Steps and their values.

    def step(self, kind: Any, target: str, arguments: Any) -> Step:
        (grad, autocast), (usual_grad, usual_autocast) = _modes(), self._ambient
        step = Step(kind, target, None, [number for number, _ in self._when], scopes=[*self.scopes], when=self._when)
        step.grad = None if grad == usual_grad else grad
        step.autocast = None if autocast == usual_autocast else autocast
        step.arguments = write(arguments, functools.partial(self._refer, step))
        return step

    def _refer(self, step: Step, thing: Any) -> list[Any] | None:
        provenance = self.provenance
        if reference := provenance.reference_to_held(thing):
            if isinstance(thing, Tensor) and thing in self._left_over:
                raise _left_over_refusal(*reference)
            step.held += reference[1:] if reference[0] == "state" and reference[1] not in step.held else ()
            return reference
        if isinstance(thing, Scalar):
            if thing.recorder is not self:
                raise Uncuttable(
                    "it reads a size that an earlier call left behind", user_lines(), "Pass it as an argument"
                )
            number = thing.number
        elif isinstance(thing, Tensor) and (thing in provenance.numbers or thing in provenance.inner):
            number = provenance.numbers[thing] if thing in provenance.numbers else self._tap(thing)
        elif isinstance(thing, Tensor) and (provenance.shares_traced_memory(thing) or thing in self._left_over):
            raise Unwritable("one of its tensors was made outside torch's operations, or by an earlier call")
        else:
            return None
        step.reads.append(number)
        return ["value", number]

    def _tap(self, tensor: Tensor) -> int:
        inner = self.provenance.inner[tensor]
        if not inner.tap:
            raise MustOpen(inner.step.target, "hands a tensor on without returning it")
        inner.step.taps.append((self.provenance.add(Source.DATA, tensor), inner.tap))
        self.tapped[id(inner.step)].append(tensor.detach().clone())
        return inner.step.taps[-1][0]

    def sources(self, arguments: Any) -> Iterator[Source]:
        for leaf in leaves(arguments):
            if isinstance(leaf, Tensor):
                yield self.provenance.source_of(leaf)
            elif isinstance(leaf, Scalar):
                yield self.provenance.sources[leaf.number]

    def add(self, step: Step, written: list[Tensor], source: Source, reshaped: Sequence[Tensor] = ()) -> None:
        """Add a step. Sizes are read where a tensor is made, so that no tensor crosses a cut only to be measured."""
        provenance = self.provenance
        if not step.computes and len(step.reads) == 1 and step.reads[0] in self._made_in:
            self._made_in[step.reads[0]].append(step)
            return
        self._steps.append([step])
        changed = self.writes[id(step)] = [provenance.memory_of(tensor) for tensor in written]
        for number in [number for number, memory in provenance.memory.items() if memory in changed] if changed else ():
            provenance.sources[number] = max(provenance.sources[number], source)
        self._made_in |= {
            provenance.numbers[tensor]: self._steps[-1] for tensor in reshaped if tensor in provenance.numbers
        }

    def number(
        self, step: Step, result: Any, source: Source, stays: Sequence[Tensor] = (), numbers_from: Source | None = None
    ) -> Any:
        """Number the result's tensors and numbers as values. Those in `stays` changed in place, and are known."""
        provenance = self.provenance

        def follow(leaf: Any) -> Any:
            if not is_followed(leaf):
                return leaf
            if not isinstance(leaf, Tensor):
                step.results.append(provenance.add(source if numbers_from is None else numbers_from))
                return scalars.scalar(self, step.results[-1], leaf)
            is_known = leaf in provenance.numbers or provenance.reference_to_held(leaf)
            if is_known and any(leaf is tensor for tensor in stays):
                step.results.append(provenance.add(source))
                return leaf
            # Another micro-batch may get a new tensor where this one got its argument back, so each needs a number.
            leaf = leaf.view_as(leaf) if is_known and leaf.layout == torch.strided else leaf
            step.results.append(provenance.add(source, leaf))
            self._made_in[step.results[-1]] = self._steps[-1]
            return leaf

        step.form = form_of(result)
        step.lines = user_lines() if step.computes and step.form != "tensor" else ""
        return map_leaves(follow, result)


def _left_over_refusal(tag: str, *where: Any) -> Uncuttable:
    name = f"the buffer {where[0]}" if tag == "state" else f"the attribute {'.'.join(filter(None, where[:2]))}"
    problem = f"it reads what an earlier call left in {name}, which a trace would never do"
    return Uncuttable(problem, user_lines(), IN_PLACE)


def _modes() -> tuple[bool, str]:
    autocast = dtype_name(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else "off"
    return torch.is_grad_enabled(), autocast


def is_torch(names: dict[str, Any]) -> bool:
    return names.get("__name__", "").partition(".")[0] == "torch"


def _is_an_assertion() -> bool:
    """Return whether torch._check or its kin is asking. They only raise an error, as a failed guard does."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(is_torch(frame.f_globals) and frame.f_code.co_name.startswith("_check") for frame in frames)


def run_forward(forward: Callable[[], Any]) -> Any:
    """Call `forward` from a frame at which `user_lines` stops."""
    return forward()


def user_lines() -> str:
    """Format the last few of the user's stack frames between the model's forward and here."""
    frames = itertools.takewhile(
        lambda at: at[0].f_code is not run_forward.__code__, traceback.walk_stack(sys._getframe())
    )
    shown = (user_frames([traceback.FrameSummary(f.f_code.co_filename, line, f.f_code.co_name)]) for f, line in frames)
    return "".join(reversed(list(itertools.islice(filter(None, shown), _MOST_FRAMES))))
