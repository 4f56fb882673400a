"""A model that `model.module` names, as layers that are parts of its traced forward.

Training and evaluation have a graph each. A layer holds its part of both, and its values are bundles of whatever that
mode's part hands on. The state of the random generators is one more value, passed from each layer that may draw from
them to the next, so that dropout is that of the uncut model wherever the cuts lie.
"""

import bisect
import copy
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.modules import buffers_of, children_of, parameters_of, unsaved_buffers_of
from stagewise.common.seeding import generator_states, restore_generators
from stagewise.common.tree import describe, dtype_name, flatten
from stagewise.config.layers import INPUT
from stagewise.model.builder import PLAIN, BuildOptions, BuiltLayer, ModelBuilder, child_of
from stagewise.model.existing import OUTPUT, ModuleBuilder
from stagewise.model.tracing.arguments import reader
from stagewise.model.tracing.blocks import ancestors
from stagewise.model.tracing.graph import FREE_THE_SIZE, Graph, TracedModule, Uncuttable
from stagewise.model.tracing.replay import Replay, TraceDoesNotHold
from stagewise.planning.plan import RANDOM_STATE, Layer

Route = tuple[int, tuple[int, ...]]  # the layer that makes some values, and the later ones that read them


class _Parts:
    """One graph, split where the layers start."""

    def __init__(self, graph: Graph, starts: Sequence[int], inputs: int) -> None:
        self.graph = graph
        self.steps = [graph.steps[start:end] for start, end in itertools.pairwise([*starts, len(graph.steps)])]
        home, readers = dict.fromkeys(range(inputs), 0), defaultdict(set)
        for place, step in enumerate(graph.steps):
            home |= dict.fromkeys(step.makes, part := bisect.bisect_right(starts, place) - 1)
            for number in step.reads:
                readers[number].add(part)
        for number in graph.output_reads:
            readers[number].add(len(starts) - 1)
        self.bundles: dict[Route, list[int]] = defaultdict(list)
        for number, part in home.items():
            if later := readers[number] - {part}:
                self.bundles[part, tuple(sorted(later))].append(number)


class TracedBuilder(ModelBuilder):
    """Builds `model.module` a layer at a time. A layer holds the user's real submodules, and fills only those."""

    def __init__(self, whole: ModuleBuilder, traced: TracedModule) -> None:
        self.resolved, self.ties, self._whole, self._traced = whole.resolved, whole.ties, whole, traced
        self.model, self.unused, self._names = whole.model, whole.unused, list(traced.starts)
        self._modes = [
            _Parts(graph, [starts[mode] for starts in traced.starts.values()], len(traced.input_types))
            for mode, graph in enumerate((traced.training, traced.evaluation))
        ]
        parts = range(len(self._names))
        routes = {route for mode in self._modes for route in mode.bundles}
        # The loss's value goes back along the edges, so no layer may be a dead end.
        unlinked = set(parts[:-1]) - {part for part, readers in routes if readers[0] == part + 1}
        self._routes = sorted(routes | {(part, (part + 1,)) for part in unlinked})
        random = [part for part in parts if any(step.random for mode in self._modes for step in mode.steps[part])]
        self._random = sorted({0, *random}) if random else []
        self.layers = [self._layer(part) for part in parts]
        self._modules, self._tensors = self._assign_to_layers()
        self._ghost: nn.Module | None = None

    def _reads(self, part: int) -> list[Route]:
        return [route for route in self._routes if part in route[1]]

    def _writes(self, part: int) -> list[Route]:
        return [route for route in self._routes if route[0] == part]

    def _layer(self, part: int) -> Layer:
        names = self._names

        def value(route: Route) -> str:
            number = self._writes(route[0]).index(route)
            return f"{names[route[0]]}#{number + 1}" if number else names[route[0]]

        inputs = [INPUT] if part == 0 else [value(route) for route in self._reads(part)]
        outputs = [value(route) for route in self._writes(part)]
        if part in self._random[1:]:
            inputs.append(f"{names[self._random[self._random.index(part) - 1]]}{RANDOM_STATE}")
        if part == len(names) - 1:
            outputs.append(OUTPUT)
        elif part in self._random[:-1]:
            outputs.append(f"{names[part]}{RANDOM_STATE}")
        return Layer(names[part], tuple(inputs), tuple(outputs), begins_forward=part == 0)

    def _assign_to_layers(self) -> tuple[list[list[str]], list[list[str]]]:
        """Return each layer's whole submodules and single tensors. All state goes to some layer, used or not."""
        state, modules, tensors = self._whole.state, [], []
        for part in range(len(self._names)):
            steps = [step for mode in self._modes for step in mode.steps[part]]
            called = dict.fromkeys(step.target for step in steps if step.kind == "module")
            modules.append([name for name in called if not called.keys() & ancestors(name)])
            held = [name for step in steps for name in step.held]
            held += [name for mode in self._modes for name in mode.graph.output_held if part == len(self._names) - 1]
            tensors.append([name for name in dict.fromkeys(held) if not called.keys() & ancestors(name)])
        owners = {name: part for part, names in reversed(list(enumerate(modules))) for name in names}
        home = {name: owners[parent] for name in state for parent in ancestors(name) if parent in owners}
        home |= {name: part for part, names in enumerate(tensors) for name in names if name not in home}
        for name in [name for name in state if name not in home]:
            twins = [other for other in self._whole.names_of(state[name]) if other in home]
            nearest = max(twins or home, key=functools.partial(_kinship, name), default=None)
            tensors[home[nearest] if nearest else 0].append(name)
        return modules, tensors

    def build(self, layer: Layer, options: BuildOptions = PLAIN) -> BuiltLayer:
        holder = self._holder(self._whole.model, layer)
        options.compact(holder, lambda tensor: self._whole.fill([tensor]))
        self._whole.fill([*holder.parameters(), *holder.buffers()], options.loaded)
        if options.device.type != "cpu":
            holder.to(options.device)
            for name in self._tensors[self._names.index(layer.name)]:  # `to` has put new buffers into the stand-ins
                *path, attribute = name.split(".")
                setattr(child_of(self._whole.model, *path), attribute, getattr(child_of(holder, *path), attribute))
        return self._built(self._whole.model, layer, holder, options)

    def sketch(self, layer: Layer) -> BuiltLayer:
        if self._ghost is None:
            twins = {id(tensor): _on_meta(tensor) for tensor in self._whole.state.values()}
            self._ghost = copy.deepcopy(self._whole.model, twins)
        holder = self._holder(self._ghost, layer)
        return self._built(self._ghost, layer, holder, BuildOptions(torch.device("meta")))

    def assemble(self, built: Mapping[str, BuiltLayer]) -> nn.Module:
        return self._whole.model

    def restore_output(self, output: Any) -> Any:
        return self._whole.restore_output(output)

    def _holder(self, model: nn.Module, layer: Layer) -> nn.Module:
        part, holder = self._names.index(layer.name), _Holder(model)
        for name in self._modules[part]:
            *path, last = name.split(".")
            children_of(_stand_in(holder, path))[last] = model.get_submodule(name)
        for name in self._tensors[part]:
            *path, last = name.split(".")
            owner, stand_in = child_of(model, *path), _stand_in(holder, path)
            table: Any = parameters_of if last in parameters_of(owner) else buffers_of
            table(stand_in)[last] = table(owner)[last]
            unsaved_buffers_of(stand_in).update(unsaved_buffers_of(owner))
        return holder

    def _built(self, model: nn.Module, layer: Layer, holder: nn.Module, options: BuildOptions) -> BuiltLayer:
        part = self._names.index(layer.name)
        training, evaluating = (self._runner(model, mode, part, options) for mode in self._modes)
        takes_random, gives_random = part in self._random[1:], part in self._random[:-1]

        def call(*values: Any) -> Sequence[Any]:
            if takes_random and options.draws_random:
                restore_generators(values[-1], options.device)
            results = (training if holder.training else evaluating)(values[:-1] if takes_random else values)
            if not gives_random:
                return results
            return [*results, generator_states(options.device) if options.draws_random else None]

        return BuiltLayer(layer, holder, call, likeness=self._likeness(model, part))

    def _likeness(self, model: nn.Module, part: int) -> str | None:
        """Return a key that like layers share, if this layer is one call of one block, as most are."""
        steps = self._modes[0].steps[part]
        if len(self._modules[part]) != 1 or self._tensors[part] or sum(step.computes for step in steps) != 1:
            return None
        call = next(step for step in steps if step.computes)
        arguments = re.sub(r"'value', \d+", "", repr(call.arguments))
        sizes = [len(self._modes[0].bundles.get(route, ())) for route in self._writes(part)]
        return repr((model.get_submodule(self._modules[part][0]), arguments, sizes, len(self.layers[part].outputs)))

    def _runner(
        self, model: nn.Module, mode: _Parts, part: int, options: BuildOptions
    ) -> Callable[[Sequence[Any]], list[Any]]:
        arriving = [number for route in self._reads(part) for number in mode.bundles.get(route, ())]
        leaving = [mode.bundles.get(route, []) for route in self._writes(part)]
        is_last = part == len(self._names) - 1
        replay = Replay(mode.steps[part], {*itertools.chain(*leaving), *mode.graph.output_reads}, model, options)
        output = reader(mode.graph.output, model, options.device) if is_last else None

        def run(bundles: Sequence[Any]) -> list[Any]:
            if part == 0:
                values = dict(enumerate(self._input_tensors(bundles[0])))
            else:
                values = dict(zip(arriving, itertools.chain(*bundles), strict=True))
            try:
                replay.run(values)
            except TraceDoesNotHold as failure:
                raise _why_it_does_not_hold(failure, bundles).refusal(model) from None
            if output:
                return [self._whole.caller.plain(output(values))]
            return [[values[number] for number in bundle] for bundle in leaving]

        return run

    def _input_tensors(self, input: Any) -> list[Tensor]:
        skeleton, tensors = flatten(input)
        types = [dtype_name(tensor.dtype) for tensor in tensors]
        if (skeleton, types) != (self._traced.input_skeleton, self._traced.input_types):
            problem = (
                f"it was traced with tensors of {', '.join(self._traced.input_types)}, and now gets {describe(input)}"
            )
            fix = "Give all batches one form, and put whatever varies in tensors"
            raise Uncuttable(problem, "", fix).refusal(self._whole.model)
        return tensors


class _Holder(nn.Module):
    """Holds a layer's part of the model under its names in the whole. The model's own `train` sets the modes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._set_mode = model.train

    def train(self, mode: bool = True) -> "_Holder":
        self.training = mode
        self._set_mode(mode)
        return self


def _stand_in(holder: nn.Module, path: Sequence[str]) -> nn.Module:
    for name in path:
        holder = children_of(holder).setdefault(name, nn.Module())  # type: ignore[assignment]
    return holder


def _why_it_does_not_hold(failure: TraceDoesNotHold, inputs: Sequence[Any]) -> Uncuttable:
    step = failure.step
    if failure.found and step.kind == "module":
        problem = f"'{step.target}' gave {step.form} when it was traced, and now gives {failure.found}"
        return Uncuttable(problem, step.lines, "Let it always return the same form")
    problem = f"its trace does not hold for {describe(inputs[0] if len(inputs) == 1 else inputs)}"
    return Uncuttable(problem, step.lines, f"Pad the inputs to one size. {FREE_THE_SIZE}")


def _on_meta(tensor: Tensor) -> Tensor:
    made = tensor.detach().to("meta")
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def _kinship(name: str, other: str) -> int:
    """Return how many submodules hold both names."""
    return len(list(itertools.takewhile(bool, map(str.__eq__, name.split("."), other.split(".")))))
