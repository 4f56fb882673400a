"""Takes a trial through all layers, of which only one is built at a time, and each kind only once."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stagewise._compat.dispatch import TorchDispatchMode, named_arguments
from stagewise._compat.modules import has_hooks, own_attributes
from stagewise.common.limits import available_memory
from stagewise.common.tree import describe, tensors_in
from stagewise.config.layers import INPUT
from stagewise.data.layout import Layout
from stagewise.data.microbatches import join
from stagewise.errors import StagewiseError
from stagewise.inspection.probe.layer import WHOLE, LayerFindings, LayerProbe
from stagewise.inspection.probe.relations import leaves, relate, unexplained
from stagewise.inspection.probe.stand_ins import LARGE
from stagewise.inspection.probe.trial import Three, Trial
from stagewise.model.builder import BuildOptions, ModelBuilder
from stagewise.model.no_randomness import NoRandomness
from stagewise.model.shard import is_frozen, parameter_names
from stagewise.planning.costs import LayerProfile
from stagewise.planning.plan import Layer


@dataclass
class ModelFindings:
    trial: Trial
    outputs: Three = (None, None, None)
    layout: Layout = None
    mixing: str | None = None  # why some of the outputs fit no relation
    certain_cause: str | None = None  # a cause that counts whatever the loss does
    ignored: set[int] = field(default_factory=set)  # labels that a cross-entropy in the model passes over
    aliases: list[set[str]] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)
    changes_buffers: bool = False
    has_drawn: bool = False  # whether it drew random numbers


class ModelProbe:
    """Probes the layers in order. With `shake`, it moves the weights away from their initial values."""

    def __init__(self, builder: ModelBuilder, layers: list[LayerProfile], shake: bool) -> None:
        self._builder, self._profiles, self._shake = builder, {layer.name: layer for layer in layers}, shake
        self._model_name = type(getattr(builder, "model", None)).__name__
        self._likeness = {layer.name: self._likeness_of(layer) for layer in builder.layers}

    def _likeness_of(self, layer: Layer) -> str:
        with contextlib.suppress(Exception):  # its constructor may read values
            if (built := self._builder.sketch(layer)).likeness:
                return repr((built.likeness, _settings_of(built.module)))
        return layer.name

    def run(self, trial: Trial, training: bool) -> ModelFindings:
        found, values, done = ModelFindings(trial), {INPUT: trial.side(0)}, dict[str, LayerFindings]()
        last_read = {value: layer for layer in self._builder.layers for value in layer.inputs}
        for layer in self._builder.layers:
            inputs: Any = tuple([values[name][which] for name in layer.inputs] for which in range(3))
            case = repr((self._likeness[layer.name], describe(inputs[WHOLE]), found.mixing))
            if (seen := done.get(case)) is None:
                seen = self._probe(layer, inputs, found, training)
                _note_aliases(seen.changed_inputs, values, found.aliases)
                if not (seen.changed_inputs or seen.changed_parameters or seen.mixing or _passes_on(inputs, seen)):
                    done[case] = seen
            for place, name in enumerate(layer.outputs):
                values[name] = (seen.outputs[0][place], seen.outputs[1][place], seen.outputs[2][place])
            found.outputs, found.certain_cause = values[layer.outputs[-1]], found.certain_cause or seen.certain_cause
            values = {name: value for name, value in values.items() if last_read.get(name) is not layer}
            if seen.mixing or found.mixing:  # what no later layer reads cannot be the cause
                is_live = any(unexplained(value, relate(value, trial.counts)) for value in values.values())
                found.mixing = (found.mixing or seen.mixing) if is_live else None
        found.layout = relate(found.outputs, trial.counts)
        return found

    def _probe(self, layer: Layer, inputs: Three, found: ModelFindings, training: bool) -> LayerFindings:
        profile, counts = self._profiles[layer.name], found.trial.counts
        if self._builder.resolved.module is None and 3 * profile.state_bytes > available_memory():
            raise StagewiseError(f"layer '{layer.name}' is too large to try on worker 0")
        large = {name for name, canonical in profile.canonical.items() if profile.parameters[canonical] > LARGE}
        built = self._builder.build(layer, BuildOptions(loaded=frozenset(large)))
        parameters = parameter_names(self._builder, built)
        for parameter, names in parameters.values():
            if is_frozen(self._builder, names):
                parameter.requires_grad_(False)
        probe = LayerProbe(built, self._model_name, self._shake)
        with torch.set_grad_enabled(training), NoRandomness() as draws, _IgnoredLabels(found.ignored):
            seen = probe.probe(inputs, counts, training)
        found.has_drawn |= draws.has_drawn or probe.has_drawn
        found.changes_buffers |= seen.changes_buffers
        changed = set(map(id, seen.changed_parameters))
        found.changed |= {name: layer.name for name, (parameter, _) in parameters.items() if id(parameter) in changed}
        for (first, second, whole), relation in leaves(seen.outputs, seen.layout):
            if relation and relation[0] == "axis" and whole.is_floating_point() and whole.numel() <= LARGE * 16:
                with contextlib.suppress(RuntimeError):  # so that rounding does not add up from layer to layer
                    whole.data.copy_(join([first.data, second.data], counts, relation))
        return seen


def _settings_of(holder: nn.Module) -> list[object]:
    """Return all that may make two blocks of one class behave differently. transformers' `layer_idx` does not."""
    settings: list[object] = []
    for module in holder.modules():
        is_numbered = type(module).__module__.startswith("transformers.")
        plain = {
            name: _setting(value)
            for name, value in own_attributes(module).items()
            if not (is_numbered and name == "layer_idx")
        }
        tensors = [
            (name, tensor.shape)
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        ]
        settings.append((type(module), plain, tensors, has_hooks(module)))
    return settings


def _setting(value: object) -> object:
    """Return a value to compare. A transformers config gives its id: blocks share it, and it is slow to print."""
    return describe(value) if isinstance(value, Tensor) else id(value) if hasattr(value, "to_dict") else value


def _memory_of(tensors: list[Tensor]) -> list[int]:
    return [part.untyped_storage().data_ptr() for part in tensors if part.layout == torch.strided and part.numel()]


def _passes_on(inputs: Three, seen: LayerFindings) -> bool:
    """Tell whether an output aliases an input, in which case it cannot stand for another such layer's output."""
    taken = set(_memory_of([tensor for tensor in tensors_in(inputs[WHOLE]) if tensor.requires_grad]))
    return not taken.isdisjoint(_memory_of(tensors_in(seen.outputs[WHOLE])))


def _note_aliases(changed: list[Tensor], values: dict[str, Three], groups: list[set[str]]) -> None:
    for memory in _memory_of(changed):
        holders = [
            name for name, value in values.items() for held in _memory_of(tensors_in(value[WHOLE])) if held == memory
        ]
        if len(holders) > 1:
            touching = [group for group in groups if group.intersection(holders)]
            groups[:] = [*(group for group in groups if group not in touching), set(holders).union(*touching)]


class _IgnoredLabels(TorchDispatchMode):
    def __init__(self, found: set[int]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("nll_loss_forward", "nll_loss2d_forward"):
            self._found.add(named_arguments(func, args, kwargs or {})["ignore_index"])
        return func(*args, **(kwargs or {}))
