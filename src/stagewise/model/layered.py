"""A model that `model.layers` describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagewise.common.extras import library
from stagewise.common.seeding import reseed
from stagewise.config.instantiate import instantiate
from stagewise.config.layers import INPUT, expand_layers
from stagewise.errors import StagewiseError
from stagewise.model.adapter import adapt
from stagewise.model.builder import PLAIN, BuildOptions, BuiltLayer, ModelBuilder, attach, child_of
from stagewise.planning.plan import Layer
from stagewise.storage.resolved_model import ResolvedModel


class LayeredBuilder(ModelBuilder):
    def __init__(self, resolved: ResolvedModel, seed: int) -> None:
        self.resolved = resolved
        self._seed = seed
        self._specs = {layer.name: layer for layer in expand_layers(resolved.layers)}
        self.layers = [Layer(layer.name, layer.inputs, (layer.name,)) for layer in self._specs.values()]
        self.ties = _merge_overlapping(resolved.tie)
        if resolved.adapter:
            library("peft")  # an import may draw random numbers
            self.ties = [list(map(resolved.adapter.wrapped_name, group)) for group in self.ties]

    def build(self, layer: Layer, options: BuildOptions = PLAIN) -> BuiltLayer:
        spec = self._specs[layer.name]
        reseed(self._seed, "build", layer.name)
        instance = instantiate(spec.node, spec.key)
        if not isinstance(instance, nn.Module):
            raise StagewiseError(
                f"{spec.key}: {spec.node['_target_']} gave a {type(instance).__name__}. A layer must be an nn.Module."
            )
        holder = nn.Module()
        attach(holder, layer.name, instance)
        if self.resolved.adapter:
            adapt(holder, self.resolved.adapter)
            instance = child_of(holder, *layer.name.split("."))
        options.compact(holder, lambda _: None)
        run = options.runner(instance if options.device.type == "cpu" else instance.to(options.device))
        return BuiltLayer(layer, holder, lambda *inputs: (run(*inputs),), runs_only_its_modules=True, likeness=spec.key)

    def sketch(self, layer: Layer) -> BuiltLayer:
        with torch.device("meta"):
            return self.build(layer)

    def assemble(self, built: Mapping[str, BuiltLayer]) -> nn.Module:
        model = LayeredModel(self.layers)
        for name, layer in built.items():
            attach(model, name, child_of(layer.module, *name.split(".")))
        return model


class LayeredModel(nn.Module):
    """The unsplit model: an `nn.Sequential` with skip connections."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._layers = layers

    def forward(self, input: Any) -> Any:
        values = {INPUT: input}
        for layer in self._layers:
            values[layer.name] = child_of(self, *layer.name.split("."))(*(values[name] for name in layer.inputs))
        return values[self._layers[-1].name]


def _merge_overlapping(groups: Sequence[Sequence[str]]) -> list[list[str]]:
    merged: list[list[str]] = []
    for group in groups:
        touching = [other for other in merged if set(other) & set(group)]
        merged = [other for other in merged if other not in touching]
        merged.append(list(dict.fromkeys(name for names in (*touching, group) for name in names)))
    return merged
