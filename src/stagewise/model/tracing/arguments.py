"""Takes the arguments and results of calls apart, and writes arguments as JSON that a worker can make them from.

Plain values stand for themselves. All else is a list that starts with a tag, as ["value", 7] or ["state", "head.bias"].
"""

import base64
import dataclasses
import pkgutil
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.common.tree import dtype_name
from stagewise.model.builder import child_of

Values = dict[int, Any]
_PLAIN = (type(None), bool, int, float, str)
_LARGEST_CONSTANT = 4 << 20


class Unwritable(Exception):
    """Raised for a value that no worker could rebuild."""


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, or None if the value is no container."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_dataclass = dataclasses.is_dataclass(type(value))
    if (
        type(value) in (dict, OrderedDict)
        or isinstance(value, UserDict)
        or (is_dataclass and isinstance(value, Mapping))
    ):
        return dict(value)
    if is_dataclass:  # a config of transformers refuses the usual look-up of a setting that differs between layers
        return {field.name: object.__getattribute__(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate((value.start, value.stop, value.step))) if type(value) is slice else None


def assemble(kind: Any, fields: dict[Any, Any]) -> Any:
    """Undo `fields_of`, without calling a constructor that might check or compute."""
    if kind is slice:
        return slice(*fields.values())
    if issubclass(kind, list | tuple):
        return tuple.__new__(kind, fields.values()) if hasattr(kind, "_fields") else kind(list(fields.values()))
    if issubclass(kind, Mapping):
        make: Any = kind
        return make(**fields) if dataclasses.is_dataclass(kind) else make(fields)
    made = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(made, name, item)
    return made


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) or (fields := fields_of(value)) is None:
        yield value
    else:
        for item in fields.values():
            yield from leaves(item)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each leaf. A container in which nothing changes stays the same object."""
    if isinstance(value, Tensor) or (fields := fields_of(value)) is None:
        return change(value)
    changed = {key: map_leaves(change, item) for key, item in fields.items()}
    return value if all(changed[key] is fields[key] for key in fields) else assemble(type(value), changed)


def is_followed(leaf: Any) -> bool:
    """Return whether a part of a result becomes a value of the graph. The other parts belong to its form."""
    return isinstance(leaf, Tensor) or type(leaf) in (int, float)


def form_of(result: Any) -> str:
    if isinstance(result, Tensor):
        return "tensor"
    if (fields := fields_of(result)) is not None:
        return "(" + ", ".join(f"{key}: " * isinstance(key, str) + form_of(item) for key, item in fields.items()) + ")"
    return "number" if is_followed(result) else repr(result) if isinstance(result, _PLAIN) else type(result).__name__


def import_path(thing: Any) -> str:
    path = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    if resolved(path) is not thing:
        raise Unwritable(f"{path} cannot be imported")
    return path


def resolved(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None


def write(value: Any, refer: Callable[[Any], list[Any] | None]) -> Any:
    """Write a value as JSON data. `refer` gives the tagged list for graph values and the model's tensors or objects."""
    if type(value) in _PLAIN:
        return value
    if reference := refer(value):
        return reference
    if isinstance(value, Tensor | np.ndarray):
        return _constant(value)
    if (fields := fields_of(value)) is not None:
        parts = [[write(key, refer), write(item, refer)] for key, item in fields.items()]
        return ["container", import_path(type(value)), parts]
    if isinstance(value, np.generic):
        return write(value.item(), refer)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ["import", str(value).replace(".", ":", 1)]
    if isinstance(value, torch.device):
        return ["device"]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, range):
        return write(list(value), refer)
    return ["import", "builtins:Ellipsis" if value is ... else import_path(value)]


def _constant(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return ["array", _constant(torch.as_tensor(value))]
    if value.requires_grad or value.layout != torch.strided or value.nbytes > _LARGEST_CONSTANT:
        raise Unwritable("a tensor is not the model's own. Make it a parameter or a buffer")
    content = value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return ["constant", dtype_name(value.dtype), list(value.shape), base64.b64encode(content).decode()]


def reader(written: Any, model: nn.Module, device: torch.device) -> Callable[[Values], Any]:
    """Return a function that rebuilds the written value from the graph's values."""
    if not isinstance(written, list):
        return lambda _: written
    tag, *rest = written
    if tag == "value":
        return lambda values: values.get(rest[0])  # the branch of torch.cond that was not taken has made none
    if tag == "container":
        kind = pkgutil.resolve_name(rest[0])
        parts = [(reader(key, model, device)({}), reader(item, model, device)) for key, item in rest[1]]
        return lambda values: assemble(kind, {key: read(values) for key, read in parts})
    if tag == "state":
        *path, name = rest[0].split(".")
        owner = child_of(model, *path)
        return lambda _: getattr(owner, name)
    fixed = _fixed(tag, rest, model, device)
    return (lambda _: fixed.clone()) if tag == "constant" else lambda _: fixed  # the code may change it in place


def _fixed(tag: str, rest: list[Any], model: nn.Module, device: torch.device) -> Any:
    if tag == "module":
        return model.get_submodule(rest[0])
    if tag == "attribute":
        found = list(leaves(vars(model.get_submodule(rest[0]))[rest[1]]))[rest[2]]
        return found.to(device) if isinstance(found, Tensor) else found
    if tag == "constant":
        raw = torch.from_numpy(np.frombuffer(base64.b64decode(rest[2]), np.uint8).copy())
        return raw.view(getattr(torch, rest[0])).view(rest[1]).to(device)
    if tag == "array":
        return reader(rest[0], model, torch.device("cpu"))({}).numpy()
    if tag == "complex":
        return complex(*rest)
    return device if tag == "device" else pkgutil.resolve_name(rest[0])
