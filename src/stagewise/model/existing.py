"""A model that `model.module` names, in one piece and with its own forward."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.common.extras import library
from stagewise.common.seeding import reseed
from stagewise.config.instantiate import instantiate, locate, targets
from stagewise.config.layers import INPUT
from stagewise.config.schema import Node
from stagewise.errors import StagewiseError
from stagewise.model.adapter import adapt
from stagewise.model.builder import PLAIN, BuildOptions, BuiltLayer, ModelBuilder
from stagewise.model.calling import Caller
from stagewise.model.checks import check_ties, checked_state
from stagewise.model.frozen.unused import freeze_unused
from stagewise.model.lazy_init import LazyInit
from stagewise.planning.plan import Layer
from stagewise.storage.resolved_model import ResolvedModel

OUTPUT = "(output)"
_KEY = "model.module"


class ModuleBuilder(ModelBuilder):
    def __init__(self, resolved: ResolvedModel, seed: int) -> None:
        assert resolved.module
        self.resolved = resolved
        for key, path in targets(resolved.module, _KEY):
            locate(path, key)  # an import may draw random numbers, and happens only once
        if resolved.adapter:
            library("peft")
        reseed(seed, "build")
        self._lazy = LazyInit()
        node = resolved.module
        self.model: nn.Module = self._lazy.construct(lambda: _constructed(resolved, node))
        self.state: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        self.state.update(self.model.named_buffers(remove_duplicate=False))
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.state.items():
            self._names[id(tensor)].append(name)
        shared = [names for names in self._names.values() if len(names) > 1]
        self.ties = [names for names in shared if isinstance(self.state[names[0]], nn.Parameter)]
        self.unused = freeze_unused(self.model, resolved)
        self.caller = Caller(self.model, resolved)
        self.layers = [Layer(type(self.model).__name__, (INPUT,), (OUTPUT,), begins_forward=True)]

    def build(self, layer: Layer, options: BuildOptions = PLAIN) -> BuiltLayer:
        options.compact(self.model, lambda tensor: self.fill([tensor]))
        self.fill(self.state.values(), options.loaded)
        return self._whole(layer, options.runner(self.model.to(options.device)))

    def fill(self, tensors: Iterable[Tensor], loaded: Collection[str] = ()) -> None:
        """Give the tensors their initial values, except those whose names are about to be loaded."""
        tensors = [tensor for tensor in tensors if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__]
        names = {
            id(tensor): [*(own := self.names_of(tensor)), *map(self.resolved.stored_name, own)] for tensor in tensors
        }
        self._lazy.skip(tensor for tensor in tensors if any(name in loaded for name in names[id(tensor)]))
        self._lazy.fill(tensors)

    def names_of(self, tensor: Tensor) -> list[str]:
        return self._names.get(id(tensor), [])

    def sketch(self, layer: Layer) -> BuiltLayer:
        return self._whole(layer, self.model)

    def _whole(self, layer: Layer, run: Callable[..., Any]) -> BuiltLayer:
        return BuiltLayer(layer, self.model, lambda input: (self.caller(input, run),))

    def assemble(self, built: Mapping[str, BuiltLayer]) -> nn.Module:
        return self.model  # the layers hold its own tensors

    def restore_output(self, output: Any) -> Any:
        return self.caller.restore(output)


def _constructed(resolved: ResolvedModel, node: Node) -> nn.Module:
    model = instantiate({**node, "packed": True} if resolved.packed else node, _KEY)
    if not isinstance(model, nn.Module):
        raise StagewiseError(f"{_KEY}: {node['_target_']} gave a {type(model).__name__}. It must give an nn.Module.")
    checked_state(model, _KEY)
    _refuse_shared_memory(model)
    _tie(model, resolved)
    if resolved.adapter:
        adapt(model, resolved.adapter)
    return model


def _refuse_shared_memory(model: nn.Module) -> None:
    first_at: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.numel() and (other := first_at.setdefault(parameter.data_ptr(), name)) != name:
            raise StagewiseError(
                f"{_KEY}: {name} and {other} are two parameters on the same memory. Share the parameter itself "
                "(a.weight = b.weight), or give one a clone()."
            )


def _tie(model: nn.Module, resolved: ResolvedModel) -> None:
    check_ties(resolved.tie, {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)})
    for group in resolved.tie:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if any(parameter is parameters[member] for member in group):
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, parameters[group[0]])
