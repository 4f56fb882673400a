"""Finds where a traced forward can be cut: just before a submodule first runs."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import nn

from stagewise.config.layers import INPUT
from stagewise.errors import StagewiseError, listing, suggest
from stagewise.model.tracing.blocks import ancestors
from stagewise.model.tracing.graph import Graph, Step
from stagewise.model.tracing.recording import Recording

Barred = dict[int, str]  # by the place of a step before which there can be no cut, the reason
_VIEWS = "views that are changed in place would cross"  # exact, but it sends their whole base, so only if the user asks


def find_split_points(
    model: nn.Module, traces: Sequence[tuple[Graph, Barred]], cuts: Sequence[str]
) -> dict[str, list[int]]:
    """Return the name of each layer, in order, with the index of its first step in each graph."""
    modules = dict(model.named_modules(remove_duplicate=False))
    starts, barred = [_starts(graph) for graph, _ in traces], [bars for _, bars in traces]
    everywhere = {name: [at[name] for at in starts] for name in starts[0] if all(name in at for at in starts)}
    possible = {
        name: places
        for name, places in everywhere.items()
        if not any(place in bars for place, bars in zip(places, barred, strict=True))
    }
    chosen: dict[str, list[int]] = {}
    for name in cuts:
        reasons = {bars.get(place) for place, bars in zip(everywhere.get(name, ()), barred, strict=False)}
        if name not in everywhere or reasons - {None, _VIEWS}:
            why = _why_not(name, name in modules, everywhere.get(name), barred)
            raise StagewiseError(f"partition.cuts: {why} {suggest(name, possible)}")
        if not _add(chosen, name, everywhere[name]):
            raise StagewiseError(
                f"partition.cuts: '{name}' starts where one of {listing(chosen)} does, or they change order between "
                "training and evaluation. Leave one out."
            )
    first_weight = _first_weight(model, traces[0][0])
    # "blocks.0" says more than "blocks".
    for name in sorted(possible, key=lambda name: isinstance(modules[name], nn.ModuleList | nn.ModuleDict)):
        if possible[name][0] > first_weight:
            _add(chosen, name, possible[name])
    later = dict(sorted(chosen.items(), key=lambda item: item[1]))
    return {_first_name(model, traces[0][0], later): [0] * len(traces), **later}


def _first_name(model: nn.Module, graph: Graph, later: dict[str, list[int]]) -> str:
    """Name the piece before the first cut after the first submodule that it calls, or else after the forward."""
    end = min((places[0] for places in later.values()), default=len(graph.steps))
    called = (step.target for step in graph.steps[:end] if step.kind == "module")
    return next((name for name in called if name not in ("", INPUT, *later)), f"{type(model).__name__}.forward")


def _add(chosen: dict[str, list[int]], name: str, places: list[int]) -> bool:
    fits = all(
        all(map(operator.lt, places, other)) or all(map(operator.gt, places, other)) for other in chosen.values()
    )
    if fits:
        chosen[name] = places
    return fits


def _why_not(name: str, exists: bool, places: list[int] | None, barred: list[Barred]) -> str:
    if not exists:
        return f"the model has no submodule '{name}'."
    if places is None:
        return f"the forward does not call '{name}' in both training and evaluation, or it computes nothing."
    reason = next(bars[place] for place, bars in zip(places, barred, strict=True) if bars.get(place, _VIEWS) != _VIEWS)
    return f"the model cannot be cut at '{name}': {reason}."


def _starts(graph: Graph) -> dict[str, int]:
    """Return each submodule's first step. A ModuleList is never called, but starts where its first member does."""
    starts: dict[str, int] = {}
    for place, step in enumerate(graph.steps):
        for scope in step.scopes if step.computes else ():
            for name in (*ancestors(scope), scope):
                starts.setdefault(name, place)
    return starts


def _first_weight(model: nn.Module, graph: Graph) -> int:
    """Find the first step with weights. A stage that ended before it would train nothing, and hand on the input."""
    parameters = dict(model.named_parameters())

    def has_weights(step: Step) -> bool:
        is_a_module_with_some = step.kind == "module" and list(model.get_submodule(step.target).parameters())
        return bool(is_a_module_with_some or parameters.keys() & step.held)

    return next((place for place, step in enumerate(graph.steps) if has_weights(step)), 0)


def barred_places(model: nn.Module, graph: Graph, recording: Recording) -> Barred:
    """Find where a cut would split a torch.cond, or hide a change from something that shares the memory or state."""
    provenance, steps = recording.provenance, graph.steps
    last_write = {written: place for place, step in enumerate(steps) for written in recording.writes[id(step)]}
    made = {number: place for place, step in enumerate(steps) for number in step.makes}
    last_read = {number: place for place, step in enumerate(steps) for number in step.reads}
    last_read |= dict.fromkeys(graph.output_reads, len(steps) - 1)
    barred: Barred = {}

    crossing = Counter[tuple[int, int]]()
    for number, end in last_read.items():
        if (memory := provenance.memory.get(number)) in last_write and memory is not None:
            crossing.update((memory, place) for place in range(made.get(number, 0) + 1, end + 1))
    for (memory, place), count in crossing.items():
        if count > 1 and place <= last_write[memory]:
            barred[place] = _VIEWS

    users: defaultdict[object, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        tensors = [provenance.state[name] for name in step.held]
        if step.kind == "module":
            tensors += model.get_submodule(step.target).buffers()
            users[step.target].append(place)
        for buffer in [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]:
            users[provenance.memory_of(buffer)].append(place)
    for shared in users.keys() & last_write.keys():
        both_sides = range(users[shared][0] + 1, users[shared][-1] + 1)
        barred |= dict.fromkeys(both_sides, "a buffer or an attribute that the forward changes is used on both sides")

    in_a_branch = [place + after for place, step in enumerate(steps) if step.when for after in (0, 1)]
    barred |= dict.fromkeys(in_a_branch, "it runs inside a torch.cond")
    first = next((place for place, step in enumerate(steps) if step.computes), len(steps))
    return barred | dict.fromkeys(range(first + 1), "the forward starts there, so the first stage would be empty")
