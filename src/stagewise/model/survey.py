"""Learns each layer's parameters, cost and outputs without allocating the model."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakTensorKeyDictionary

from stagewise.config.layers import INPUT
from stagewise.errors import StagewiseError, suggest
from stagewise.model.blueprint import Blueprint, BuiltLayer
from stagewise.model.outline import counting_saved, outline_of
from stagewise.model.part import is_frozen, matches, parameter_names
from stagewise.planning.costs import FLOPS_PER_ELEMENT, LayerSurvey, ValueSurvey
from stagewise.planning.plan import Layer
from stagewise.tree import describe, tensors_in

_JOINING = {"cat", "stack", "copy_", "slice_scatter", "select_scatter", "where"}
_SHAPE_ONLY = {"ones_like", "zeros_like", "empty_like", "full_like", "new_ones", "new_zeros", "new_empty", "new_full"}


def survey_model(blueprint: Blueprint, sample: Any, run: bool) -> tuple[list[LayerSurvey], dict[str, ValueSurvey]]:
    """With `run`, the sample (a micro-batch's input) passes through the layers, on the meta device where they allow."""
    blueprint.vet()
    layers = []
    trials: dict[str, tuple[Any, float, int] | None] = {}
    watcher = _Watcher(keep_text=outline_of(sample) == outline_of(sample, keep_text=True))
    values = {INPUT: sample}
    watcher.mark(sample, raw=True)
    described = {INPUT: watcher.describe(sample)}
    for layer in blueprint.layers:
        built, is_sketch = _sketch_or_build(blueprint, layer)
        layers.append(found := _survey_state(blueprint, built))
        if not run or not all(name in values for name in layer.inputs):
            continue
        inputs = [values[name] for name in layer.inputs]
        # A repeated layer is tried once for each kind of input.
        case = repr((built.likeness or layer.name, len(found.trainable), [described[name] for name in layer.inputs]))
        if case not in trials:
            trials[case] = _try_running(blueprint, built, is_sketch, inputs, watcher)
        if trial := trials[case]:
            outputs, found.work, found.activation_bytes = trial
            found.passes = 3 if found.trainable else 1 + any(part.requires_grad for part in tensors_in(inputs))
            for name, output in zip(layer.outputs, outputs, strict=True):
                values[name] = watcher.moved(output, "meta")
                described[name] = watcher.describe(values[name])
    _check_names(blueprint, layers)
    return layers, described


def _sketch_or_build(blueprint: Blueprint, layer: Layer) -> tuple[BuiltLayer, bool]:
    try:
        return blueprint.sketch(layer), True
    except Exception:
        return blueprint.build(layer), False  # its constructor reads values, or is at fault


def _survey_state(blueprint: Blueprint, built: BuiltLayer) -> LayerSurvey:
    name = built.layer.name
    state = built.module.state_dict(keep_vars=True)
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise StagewiseError(f"layer '{name}' keeps {key} as extra state, which cannot be saved. Use a buffer.")
        if nn.parameter.is_lazy(value):
            raise StagewiseError(
                f"layer '{name}' is a lazy module: {key} has no shape yet. Give its input size, as nn.Linear takes it."
            )
    parameters = parameter_names(blueprint, built)
    trainable = {key: part for key, (part, names) in parameters.items() if _trains(blueprint, part, names)}
    return LayerSurvey(
        name=name,
        state={key: tuple(value.shape) for key, value in state.items()},
        parameters={key: parameter.numel() for key, (parameter, _) in parameters.items()},
        canonical={alias: key for key, (_, names) in parameters.items() for alias in names},
        trainable=tuple(trainable),
        state_bytes=sum(value.nbytes for value in {id(value): value for value in state.values()}.values()),
        trainable_bytes=sum(part.nbytes for part in trainable.values()),
        has_batch_norm=built.hides_batch_norm
        or any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in built.module.modules()),
    )


def _trains(blueprint: Blueprint, parameter: nn.Parameter, names: list[str]) -> bool:
    return parameter.requires_grad and not is_frozen(blueprint, names)


def _try_running(
    blueprint: Blueprint, built: BuiltLayer, is_sketch: bool, inputs: list[Any], watcher: "_Watcher"
) -> tuple[Any, float, int] | None:
    """Outputs, work and saved bytes. A layer that fails here is left for its worker to report, with real inputs."""
    for device in ("meta", "cpu") if is_sketch else ("cpu",):
        with contextlib.suppress(Exception):
            if device == "cpu" and is_sketch:
                built = blueprint.build(built.layer)
            for parameter, names in parameter_names(blueprint, built).values():
                parameter.requires_grad_(_trains(blueprint, parameter, names))
                watcher.mark(parameter, raw=False)
            arguments = watcher.moved(inputs, device)
            watcher.work = 0.0
            with counting_saved(built.module) as saved, torch.device(device), watcher:
                outputs = built.call(*arguments)
            return outputs, watcher.work, sum(saved.values())
    return None


class _Watcher(TorchDispatchMode):
    """Counts work, and follows which tensors are raw input (True) and which a parameter has shaped (False)."""

    def __init__(self, keep_text: bool) -> None:
        super().__init__()
        self._keep_text = keep_text
        self.work = 0.0
        self._raw = WeakTensorKeyDictionary()

    def mark(self, value: Any, raw: bool) -> None:
        for tensor in tensors_in(value):
            self._raw[tensor] = raw

    def moved(self, value: Any, device: str) -> Any:
        def move(tensor: Tensor) -> Tensor:
            twin = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
            twin = twin.requires_grad_(tensor.requires_grad).clone()
            if tensor in self._raw:
                self._raw[twin] = self._raw[tensor]
            return twin

        return tree_map_only(Tensor, move, value)

    def describe(self, value: Any) -> ValueSurvey:
        tensors = tensors_in(value)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        return ValueSurvey(
            shapes=describe(value),
            elements=sum(tensor.numel() for tensor in floats),
            float_bytes=sum(tensor.nbytes for tensor in floats),
            other_bytes=sum(tensor.nbytes for tensor in tensors if not tensor.is_floating_point()),
            gradient_bytes=sum(tensor.nbytes for tensor in floats if tensor.requires_grad),
            raw=any(self._raw.get(tensor, False) for tensor in tensors),
            outline=outline_of(value, self._keep_text),
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket
        if operation in flop_registry:
            self.work += flop_registry[operation](*args, **(kwargs or {}), out_val=result)
        if not func.is_view:
            self.work += FLOPS_PER_ELEMENT * sum(tensor.numel() for tensor in tensors_in(result))
        marks = {self._raw[tensor] for tensor in tensors_in([args, kwargs]) if tensor in self._raw}
        if marks and operation.__name__ not in _SHAPE_ONLY:
            raw = any(marks) if operation.__name__ in _JOINING else all(marks)
            self.mark(result, raw)
            if raw and operation.__name__ == "copy_" and args[0]._base is not None:
                self.mark(args[0]._base, raw)
        return result


def _check_names(blueprint: Blueprint, layers: list[LayerSurvey]) -> None:
    shapes = {name: list(shape) for layer in layers for name, shape in layer.state.items()}
    for group in blueprint.ties:
        for name in group:
            if name not in shapes:
                raise StagewiseError(f"model.tie: the model has no parameter '{name}'. {suggest(name, shapes)}")
            if shapes[name] != shapes[group[0]]:
                raise StagewiseError(
                    f"model.tie: {group[0]} is {shapes[group[0]]} but {name} is {shapes[name]}. "
                    "Tie only parameters of one shape."
                )
    names = [*(layer.name for layer in layers), *shapes]
    for pattern in blueprint.spec.freeze:
        if not any(matches(name, pattern) for name in names):
            raise StagewiseError(f"model.freeze: '{pattern}' matches no layer or parameter. {suggest(pattern, names)}")
