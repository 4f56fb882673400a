"""Checks a graph against a second run of the real forward, on other samples.

The second run notes what each submodule got and gave. The graph is then replayed with those answers in place of the
submodules, and must pass them the same arguments and end with the same output, bit for bit.
"""

import contextlib
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise._compat import tracing as hooks
from stagewise._compat.modules import buffers_of
from stagewise.common.seeding import python_random_state
from stagewise.model.builder import CPU, PLAIN
from stagewise.model.tracing.arguments import Values, leaves, map_leaves, reader
from stagewise.model.tracing.graph import Graph, Step, Uncuttable
from stagewise.model.tracing.module_state import PYTHON_RANDOM, BufferWatch, attributes, differing
from stagewise.model.tracing.recording import IN_PLACE
from stagewise.model.tracing.replay import Replay, TraceDoesNotHold


@dataclass(frozen=True)
class _Call:
    step: Step
    arguments: list[Any]  # the arguments' digests
    result: Any
    buffers: list[tuple[Tensor, Tensor]]  # those that it changed, with their new values


class Witness:
    """Notes each submodule's call in one traced run, and whatever Python state the code between them changes."""

    def __init__(self, model: nn.Module, hollow: set[int], find_lines: bool = False) -> None:
        """Prepare to watch a run. `hollow` has the ids of large, unfilled weights, whose products are only imitated."""
        self.calls: list[_Call] = []
        self.changed: str | None = None
        self._model, self._hollow, self._find_lines = model, hollow, find_lines
        self._modules = list(model.named_modules())
        self._called: set[str] = set()
        self._is_inside = False

    def compute(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is functional.linear and len(args) > 1 and id(args[1]) in self._hollow:
            return _product_like(args[0], len(args[1]))
        if function is torch.addmm and len(args) == 3 and id(args[2]) in self._hollow:
            return _product_like(args[1], args[2].shape[1])
        return function(*args, **kwargs)

    def watch(self, forward: Callable[[], Any]) -> Any:
        self._random, self._before = python_random_state(), self._numbers()
        torch.manual_seed(0)
        with hooks.following_lines(self._follower()) if self._find_lines else contextlib.nullcontext():
            output = forward()
        self._look()
        return output

    def call(self, step: Step, arguments: Any, run: Callable[[], Any], buffers: BufferWatch) -> Any:
        with hooks.unwatched():
            digests = _digests(arguments)
        if python_random_state() != self._random:
            self.changed = PYTHON_RANDOM
        self._called.add(step.target)
        with hooks.patched(self, "_is_inside", True):
            result = run()
        self._random = python_random_state()
        with hooks.unwatched():
            changed = [(buffer, _copy(buffer)) for buffer in buffers.changed()]
            self.calls.append(_Call(step, digests, map_leaves(_copy, result), changed))
        torch.default_generator.manual_seed(len(self.calls))  # so that a replay draws the same without the submodule
        return result

    def _numbers(self) -> dict[tuple[str, str], Any]:
        buffers = {(path, name) for path, module in self._modules for name in buffers_of(module)}
        found = attributes(self._modules).items()
        return {key: value for key, value in found if type(value) in (int, float) or key in buffers}

    def _look(self) -> None:
        if python_random_state() != self._random:
            self.changed = PYTHON_RANDOM
        for path, name in differing(self._before, self._numbers()):
            if not any(f"{path}.".startswith(f"{called}.") for called in self._called):
                what = "buffer" if name in buffers_of(self._model.get_submodule(path)) else "attribute"
                self.changed = f"the {what} {f'{path}.{name}'.lstrip('.')}"

    def _follower(self) -> Callable[[FrameType, str, Any], Any]:
        """Return a trace function that checks for changed state after each line of the files that define the model."""
        homes = {type(module).__module__ for _, module in self._modules}
        files = {getattr(sys.modules.get(home), "__file__", None) for home in homes if not home.startswith("torch.")}
        last: list[traceback.FrameSummary] = []

        def follow(frame: FrameType, event: str, _: Any) -> Any:
            if frame.f_code.co_filename not in files or self._is_inside:
                return None
            self._look()
            if self.changed:
                raise state_refusal(self.changed, "".join(traceback.format_list(last)))
            last[:] = [traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)]
            return follow

        return follow


def state_refusal(what: str, lines: str) -> Uncuttable:
    chance = "Turn layer drop and other such choices off, or draw with torch.rand and choose with torch.where"
    problem = f"it changes {what}, which a trace would do only once"
    return Uncuttable(problem, lines, chance if what == PYTHON_RANDOM else IN_PLACE)


class Audit(Replay):
    """Replays a graph against a witnessed run. Guards that fail on the way are noted, and do not stop it."""

    def __init__(self, graph: Graph, model: nn.Module, witness: Witness, tapped: Mapping[int, list[Tensor]]) -> None:
        """Prepare the replay. `tapped` has the tensors that the witnessed run picked out of each step, by step id."""
        super().__init__(graph.steps, set(graph.output_reads), model, PLAIN)
        self.failed_guards: list[Step] = []
        self.last_step: Step | None = None
        self._graph, self._witness, self._tapped, self._done = graph, witness, tapped, 0

    def agrees(self, inputs: Sequence[Tensor], output: Any) -> bool:
        values = dict(enumerate(inputs))
        torch.manual_seed(0)
        try:
            self.run(values)
        except Exception:
            return False
        replayed = reader(self._graph.output, self._model, CPU)(values)
        return self._done == len(self._witness.calls) and _digests(replayed) == _digests(output)

    def on_failed_guard(self, step: Step) -> None:
        self.failed_guards.append(step)

    def call(self, step: Step, callee: Callable[..., Any], arguments: Any, values: Values) -> Any:
        self.last_step = step
        if step.kind != "module" and not step.target.endswith(".apply"):
            return super().call(step, lambda *a, **k: self._witness.compute(callee, a, k), arguments, values)
        witnessed = self._witness.calls[self._done]
        self._done += 1
        if (witnessed.step.target, witnessed.arguments) != (step.target, _digests(arguments)):
            raise TraceDoesNotHold(step)
        for buffer, value in witnessed.buffers:
            buffer.data.copy_(value)
        torch.default_generator.manual_seed(self._done)
        values.update(zip((number for number, _ in step.taps), self._tapped[id(witnessed.step)], strict=True))
        return witnessed.result


def _product_like(input: Tensor, width: int) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    return (input[..., :1].tanh() + torch.linspace(-1, 1, width)).to(dtype)


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _digests(value: Any) -> list[Any]:
    def digest(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf)
        content = leaf.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        return leaf.shape, leaf.dtype, zlib.crc32(content.data)

    return list(map(digest, leaves(value)))
