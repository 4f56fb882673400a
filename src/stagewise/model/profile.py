"""Learns each layer's parameters, cost and outputs without allocating the model."""

import contextlib
from typing import Any

import torch
from torch import nn

from stagewise._compat.modules import is_batch_norm
from stagewise.common.tree import tensors_in
from stagewise.config.layers import INPUT
from stagewise.errors import StagewiseError, suggest
from stagewise.model.builder import BuildOptions, BuiltLayer, ModelBuilder
from stagewise.model.checks import check_ties, checked_state
from stagewise.model.cost_counter import Content, CostCounter, counting_saved
from stagewise.model.frozen.choice import candidates
from stagewise.model.shard import is_frozen, matches, parameter_names
from stagewise.planning.costs import LayerProfile, MatrixProfile, ValueProfile
from stagewise.planning.plan import Layer

_LARGE = 1 << 16  # entries
_LENGTHS = ("attention_mask", "position_ids", "spans", "scored")


def profile_model(
    builder: ModelBuilder, sample: Any, run: bool, trains: bool = True
) -> tuple[list[LayerProfile], dict[str, ValueProfile]]:
    """Profile the layers. With `run`, pass them `sample`, a micro-batch's input, on the meta device if they allow."""
    layers = []
    trials: dict[str, tuple[Any, float, int, int] | None] = {}
    counter = CostCounter(sample)
    values = {INPUT: sample}
    counter.mark(_content_of(builder, sample), Content.RAW)
    described = {INPUT: counter.describe(sample)}
    for layer in builder.layers:
        built, is_sketch = _sketch_or_build(builder, layer)
        layers.append(found := profile_state(builder, built))
        found.matrices = _matrices(builder, built, trains)
        if not run or not all(name in values for name in layer.inputs):
            continue
        inputs = [values[name] for name in layer.inputs]
        # A repeated layer is tried once for each kind of input.
        case = repr((built.likeness or layer.name, len(found.trainable), [described[name] for name in layer.inputs]))
        if case not in trials:
            trials[case] = _try_running(builder, built, is_sketch, inputs, counter)
        if trial := trials[case]:
            outputs, found.work, found.activation_bytes, found.cache_bytes = trial
            found.passes = 3 if found.trainable else 1 + any(part.requires_grad for part in tensors_in(inputs))
            for name, output in zip(layer.outputs, outputs, strict=True):
                values[name] = counter.moved(output, "meta")
                described[name] = counter.describe(values[name])
    _check_names(builder, layers)
    return layers, described


def _content_of(builder: ModelBuilder, sample: Any) -> Any:
    """Return the sample without its masks and positions, which tell only how long the texts are."""
    if builder.resolved.name and isinstance(sample, dict):
        return {key: value for key, value in sample.items() if key not in _LENGTHS}
    return sample


def _matrices(builder: ModelBuilder, built: BuiltLayer, trains: bool) -> tuple[MatrixProfile, ...]:
    found = {id(weight.parameter): weight for weight in candidates(builder, built.module, trains)}
    form = builder.resolved.quantization
    return tuple(
        MatrixProfile(
            builder.canonical(weight.name),
            weight.parameter.numel(),
            sum(weight.parameter.shape) if weight.parameter.dim() == 2 else 0,
            weight.is_frozen,
            weight.is_quantizable,
            weight.parameter.nbytes,
            weight.is_lookup,
            form if weight.is_quantizable and (form != "mxfp4" or weight.parameter.dim() == 3) else None,
            outputs=len(weight.parameter) if weight.parameter.dim() == 2 and not weight.is_lookup else 0,
        )
        for weight in found.values()
    )


def _sketch_or_build(builder: ModelBuilder, layer: Layer) -> tuple[BuiltLayer, bool]:
    try:
        return builder.sketch(layer), True
    except Exception:
        return builder.build(layer), False  # its constructor reads values, or is at fault


def profile_state(builder: ModelBuilder, built: BuiltLayer) -> LayerProfile:
    name = built.layer.name
    state = checked_state(built.module, f"layer '{name}'")
    parameters = parameter_names(builder, built)
    trainable = {key: part for key, (part, names) in parameters.items() if _trains(builder, part, names)}
    held = {id(value): value for key, value in state.items() if key not in builder.unused}
    return LayerProfile(
        name=name,
        state={key: tuple(value.shape) for key, value in state.items()},
        parameters={key: parameter.numel() for key, (parameter, _) in parameters.items()},
        canonical={alias: key for key, (_, names) in parameters.items() for alias in names},
        trainable=tuple(trainable),
        state_bytes=sum(value.nbytes for value in held.values()),
        trainable_bytes=sum(part.nbytes for part in trainable.values()),
        has_batch_norm=any(is_batch_norm(module) for module in built.module.modules()),
    )


def _trains(builder: ModelBuilder, parameter: nn.Parameter, names: list[str]) -> bool:
    return parameter.requires_grad and not is_frozen(builder, names)


def _try_running(
    builder: ModelBuilder, built: BuiltLayer, is_sketch: bool, inputs: list[Any], counter: CostCounter
) -> tuple[Any, float, int, int] | None:
    """Return outputs, work, saved bytes and cached bytes. A layer that fails is left for its worker to report."""
    for device in ("meta", "cpu") if is_sketch else ("cpu",):
        with contextlib.suppress(Exception):
            if device == "cpu" and is_sketch:
                built = builder.build(built.layer, BuildOptions(loaded=_left_empty(builder, built)))
            for parameter, names in parameter_names(builder, built).values():
                parameter.requires_grad_(_trains(builder, parameter, names))
                counter.mark(parameter, Content.WEIGHTS)
            arguments = counter.moved(inputs, device)
            with counting_saved(built.module) as saved, torch.device(device), counter.counting():
                outputs = built.call(*arguments)
            return outputs, counter.work, sum(saved.values()), counter.cache_bytes
    return None


def _left_empty(builder: ModelBuilder, sketch: BuiltLayer) -> frozenset[str]:
    """Name a pretrained layer's large weights, which stay untouched zeros: a block's experts may not fit in fp32."""
    named = sketch.module.named_parameters(remove_duplicate=False) if builder.resolved.name else ()
    return frozenset(name for name, weight in named if weight.numel() > _LARGE)


def _check_names(builder: ModelBuilder, layers: list[LayerProfile]) -> None:
    shapes = {name: shape for layer in layers for name, shape in layer.state.items()}
    check_ties(builder.ties, shapes)
    names = [*(layer.name for layer in layers), *shapes, *map(builder.resolved.stored_name, shapes)]
    for pattern in builder.resolved.freeze:
        if not any(matches(name, pattern) for name in names):
            raise StagewiseError(f"model.freeze: '{pattern}' matches no layer or parameter. {suggest(pattern, names)}")
