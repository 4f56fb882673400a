"""Some of a model's layers, built, tied and frozen."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.model.builder import BuildOptions, BuiltLayer, ModelBuilder, child_of
from stagewise.model.state import Read, load_state, tensor_state


def matches(name: str, pattern: str) -> bool:
    """Return whether the pattern names this parameter, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def is_frozen(builder: ModelBuilder, names: Iterable[str]) -> bool:
    """Return whether `model.freeze` matches one of a parameter's names, or a name that is tied to it."""
    names = set(names)
    names |= {name for group in builder.ties if names.intersection(group) for name in group}
    names |= set(map(builder.resolved.stored_name, names))
    return any(matches(name, pattern) for name in names for pattern in builder.resolved.freeze)


def parameter_names(builder: ModelBuilder, built: BuiltLayer) -> dict[str, tuple[nn.Parameter, list[str]]]:
    """Return each of the layer's parameters once, by its canonical name, with its names in this layer."""
    found: dict[int, tuple[nn.Parameter, list[str]]] = {}
    for name, parameter in built.module.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), (parameter, []))[1].append(name)
    tied = {name for group in builder.ties for name in group}
    named: dict[str, tuple[nn.Parameter, list[str]]] = {}
    for parameter, names in found.values():
        canonical = builder.canonical(next((name for name in names if name in tied), names[0]))
        first, earlier = named.get(canonical, (parameter, []))
        named[canonical] = (parameter if canonical in names else first, earlier + names)
    return named


class ModelShard:
    def __init__(
        self, builder: ModelBuilder, targets: Mapping[str, BuildOptions], loss: BuiltLayer | None = None
    ) -> None:
        """Build the layers that `targets` names. The loss's state is trained and saved like a layer's."""
        self.layers = {
            layer.name: builder.build(layer, targets[layer.name]) for layer in builder.layers if layer.name in targets
        }
        self.layers |= {loss.layer.name: loss} if loss else {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.homes: dict[str, str] = {}  # the layer in which a parameter has its canonical name, if that is here
        by_layer = {name: parameter_names(builder, built) for name, built in self.layers.items()}
        for layer, found in by_layer.items():
            for canonical, (parameter, names) in found.items():
                if canonical in names and canonical not in self.homes:
                    self.homes[canonical] = layer
                    self.parameters[canonical] = parameter
                self.parameters.setdefault(canonical, parameter)
        for layer, found in by_layer.items():
            for canonical, (local, names) in found.items():
                parameter = self.parameters[canonical]
                if local.device != parameter.device:
                    raise StagewiseError(
                        f"{canonical} is tied between stages on {parameter.device} and {local.device}. "
                        "Give them one device in partition.devices, or a worker each."
                    )
                if is_frozen(builder, names):
                    parameter.requires_grad_(False)
                for name in names:
                    *path, attribute = name.split(".")
                    setattr(child_of(self.layers[layer].module, *path), attribute, parameter)

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def train(self, mode: bool) -> None:
        for built in self.layers.values():
            built.module.train(mode)

    def state_of(self, layer: str) -> dict[str, Tensor]:
        return tensor_state(self.layers[layer].module)

    def load(self, read: Read, caveat: Callable[[str], None]) -> None:
        for built in self.layers.values():
            load_state(built.module, read, caveat)
