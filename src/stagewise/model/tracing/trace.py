"""Traces `model.module` on worker 0, for all workers."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stagewise._compat.modules import has_own_saving, has_own_state_protocol
from stagewise.common.tracebacks import describe_exception
from stagewise.common.tree import describe, dtype_name, flatten, map_tensors
from stagewise.errors import StagewiseError
from stagewise.model.existing import ModuleBuilder
from stagewise.model.tracing.arguments import leaves
from stagewise.model.tracing.audit import Audit, Witness, state_refusal
from stagewise.model.tracing.blocks import Openings, ancestors
from stagewise.model.tracing.graph import FREE_THE_SIZE, Graph, Misfit, TracedModule, Uncuttable
from stagewise.model.tracing.module_state import BufferWatch, Snapshot
from stagewise.model.tracing.recording import Recording
from stagewise.model.tracing.split_points import Barred, barred_places, find_split_points
from stagewise.model.tracing.submodule_call import MustOpen
from stagewise.model.tracing.tracer import Tracer

_LARGE_MODEL_BYTES = 64 << 20
_LARGE_TENSOR_BYTES = 1 << 18


def trace_module(
    whole: ModuleBuilder,
    inputs: Sequence[Any],
    usual: Any,
    cuts: Sequence[str],
    stages: int,
    autocast: torch.dtype | None,
) -> TracedModule:
    """Trace the first of `inputs`, and audit with the others. `usual` stands in if the model needs more samples."""
    for leaf in [leaf for leaf in leaves(inputs[0]) if not isinstance(leaf, Tensor | None)]:
        raise StagewiseError(
            f"The model cannot be cut: its input {describe(inputs[0])} holds a {type(leaf).__name__}, which a trace "
            "would fix. Put what varies in tensors and constants in model.keywords, or use partition=single."
        )

    def trace(kept_whole: Sequence[str]) -> TracedModule:
        openings = Openings(whole.model, cuts, stages, kept_whole)
        return _trace(_Session(whole, openings, inputs, usual, autocast), inputs[0], cuts, stages)

    traced = trace(())
    if traced.caveats:
        with contextlib.suppress(StagewiseError):  # the caveat then stands
            kept_whole = trace(_saving_themselves(whole))
            if len(kept_whole.starts) >= stages and not kept_whole.caveats:
                return kept_whole
    return traced


def _trace(session: "_Session", input: Any, cuts: Sequence[str], stages: int) -> TracedModule:
    whole, openings, given_up = session.whole, session.openings, dict[str, Uncuttable]()
    while True:
        try:
            traces = [session.trace(training) for training in (True, False)]
        except Uncuttable as why:
            if (name := openings.close_innermost(why.scopes)) is None:
                raise why.refusal(whole.model) from None
            given_up[name] = why
            continue
        points = find_split_points(whole.model, traces, cuts)
        called = [step.target for step in traces[0][0].steps if step.kind == "module"]
        if len(points) >= stages or not openings.open_largest(called):
            break
    if len(points) < stages and given_up:
        raise next(iter(given_up.values())).refusal(whole.model)
    notes = [
        f"'{name}' is not cut inside, though it is large: {why.problem}.\n{why.lines}{why.fix}."
        for name, why in given_up.items()
        if name in called and openings.is_large(name, stages)
    ]
    skeleton, tensors = flatten(input)
    starts = {name: (training, evaluation) for name, (training, evaluation) in points.items()}
    types, graphs = [dtype_name(tensor.dtype) for tensor in tensors], [graph for graph, _ in traces]
    return TracedModule(graphs[0], graphs[1], starts, skeleton, types, notes, _caveats_on_state(whole, graphs))


def _saving_themselves(whole: ModuleBuilder) -> list[str]:
    """Return the names of the modules whose own saving or loading code this run needs."""
    if whole.resolved.name:  # its files are read by transformers' own rules
        return []
    matters = has_own_state_protocol if whole.resolved.weights else has_own_saving
    return [
        name
        for name, module in whole.model.named_modules()
        if matters(module) and not hasattr(module, "num_batches_tracked")  # BatchNorm's code only fills that counter in
    ]


def _caveats_on_state(whole: ModuleBuilder, graphs: Sequence[Graph]) -> list[str]:
    """Return a caveat if a module with its own saving or loading code is not called whole, so no worker can run it."""
    called = {step.target for graph in graphs for step in graph.steps if step.kind == "module"}
    return [
        f"{repr(name) if name else type(whole.model).__name__} saves or loads its state by code of its own, which does "
        "not run when the model is cut"
        for name in _saving_themselves(whole)
        if not called.intersection([name, *ancestors(name)])
    ][:1]


@dataclass(frozen=True)
class _Run:
    graph: Graph
    output: Any
    recording: Recording
    witness: Witness


class _Session:
    def __init__(
        self, whole: ModuleBuilder, openings: Openings, inputs: Sequence[Any], usual: Any, autocast: torch.dtype | None
    ) -> None:
        self.whole, self._model, self.openings, self._inputs = whole, whole.model, openings, list(inputs)
        self._usual, self._autocast, self._hashes_sizes = usual, autocast, False
        # Shapes do not depend on the weights, so the large ones of a large model are never filled.
        parameters = list(self._model.parameters())
        is_large = sum(part.nbytes for part in parameters) > _LARGE_MODEL_BYTES
        self._hollow = {id(part) for part in parameters if is_large and part.nbytes > _LARGE_TENSOR_BYTES}
        whole.fill(tensor for tensor in whole.state.values() if id(tensor) not in self._hollow)

    def trace(self, training: bool) -> tuple[Graph, Barred]:
        while True:
            try:
                with self._in_mode(training):
                    return self._trace_and_audit()
            except MustOpen as why:
                if not self.openings.open(why.name):
                    refusal = Uncuttable(str(why), "", "Pass tensors as arguments, and return them")
                    refusal.scopes = [scope for scope in why.scopes if scope != why.name]
                    raise refusal from None

    @contextlib.contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        self._model.train(training)
        self._snapshot = Snapshot(self._model)
        self._left_over = WeakTensorKeyDictionary()
        with contextlib.ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.set_grad_enabled(training))
            # Types are fixed in the graph, as in `x.to(y.dtype)`, so it must see those that training will.
            stack.enter_context(
                torch.autocast("cpu", self._autocast, enabled=bool(self._autocast), cache_enabled=False)
            )
            if self._hollow:  # no backward pass follows, so nothing need be kept for one
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_form_of, _zeros_of))
            yield

    def _trace_and_audit(self) -> tuple[Graph, Barred]:
        try:
            first = self._run(self._inputs[0])
        except Misfit:
            self._inputs = [self._usual]
            first = self._run(self._usual)
        barred, harmless = barred_places(self._model, first.graph, first.recording), set[int]()
        for other in self._inputs[1:] or self._inputs:
            with contextlib.suppress(Misfit):  # as BatchNorm raises for one sample
                harmless |= self._audit(first.graph, other)
        for step in first.graph.steps:
            if id(step) in harmless:  # many forwards treat a single sample apart only to save an `expand`
                step.reads = []
        return first.graph, barred

    def _audit(self, graph: Graph, input: Any) -> set[int]:
        """Audit the graph on this input. Return the ids of the guards that fail for it, and yet change nothing."""
        buffers = BufferWatch(self._model)
        run = self._run(input)
        if run.witness.changed:
            self._run(input, find_lines=True)
            raise state_refusal(run.witness.changed, "")
        buffers.undo()
        audit = Audit(graph, self._model, run.witness, run.recording.tapped)
        if audit.agrees([tensor.clone() for tensor in flatten(input)[1]], run.output):
            return set(map(id, audit.failed_guards))
        if audit.failed_guards:
            step = audit.failed_guards[-1]
            refusal = Uncuttable("what it does depends on the number of samples", step.lines, FREE_THE_SIZE)
        else:
            step = audit.last_step or graph.steps[0]
            problem = "it does something else on a second call, or on another number of samples"
            refusal = Uncuttable(problem, step.lines, "Compute only from the arguments, parameters and buffers")
        refusal.scopes = step.scopes
        raise refusal

    def _run(self, input: Any, find_lines: bool = False) -> _Run:
        copy, witness = map_tensors(Tensor.clone, input), Witness(self._model, self._hollow, find_lines)
        recording = Recording(self._model, self._left_over, self._hashes_sizes)
        tracer = Tracer(self._model, self.openings, witness, recording)
        try:
            graph, output = tracer.trace(lambda: witness.watch(lambda: self.whole.caller.run(copy)), flatten(copy)[1])
        except (Uncuttable, MustOpen) as why:
            why.scopes = recording.scopes
            raise
        except Exception as error:
            self._refuse_misfit(input)
            if not self._hashes_sizes:
                self._hashes_sizes = True
                self._snapshot.restore()
                return self._run(input)
            lines = "\n".join(describe_exception(error).splitlines()[:40]) + "\n"
            fix = "Check that it computes only with torch between its blocks, not with numpy or lists"
            refusal = Uncuttable(f"it fails when it is traced with the input {describe(input)}", lines, fix)
            refusal.scopes = recording.scopes
            raise refusal from None
        self._left_over.update(dict.fromkeys(recording.provenance.changeable()))
        return _Run(graph, output, recording, witness)

    def _refuse_misfit(self, input: Any) -> None:
        self._snapshot.restore()
        try:
            self.whole.caller.run(map_tensors(Tensor.clone, input))
        except StagewiseError:
            raise
        except Exception as error:
            raise Misfit(
                f"The model does not fit the data: {type(self._model).__name__} fails on the input {describe(input)}.\n"
                f"{describe_exception(error)}\nCheck the model's sizes against those of the data."
            ) from None


def _form_of(saved: Tensor) -> tuple[torch.Size, torch.dtype]:
    return saved.shape, saved.dtype


def _zeros_of(form: tuple[torch.Size, torch.dtype]) -> Tensor:
    return torch.zeros(form[0], dtype=form[1])
