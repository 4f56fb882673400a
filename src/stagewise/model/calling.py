"""How a batch's input becomes the arguments of an existing module, and how its output travels."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stagewise.common.tree import describe, sequence_like
from stagewise.data.flat import LABELS
from stagewise.errors import StagewiseError, suggest
from stagewise.storage.resolved_model import ResolvedModel


class Caller:
    """Calls a user's module on a batch's input, and makes plain containers of its output.

    It remembers which of them were dataclasses, so that the loss gets those back.
    """

    def __init__(self, model: nn.Module, resolved: ResolvedModel) -> None:
        self._model = model
        self._keywords, self._field = ({}, None) if resolved.packed else (resolved.keywords, resolved.output)
        self._signature = inspect.signature(model.forward)
        self._classes: dict[tuple[Any, ...], type] = {}

    def __call__(self, input: Any, run: Callable[..., Any] | None = None) -> Any:
        """Return the output as plain containers. `run` stands in for the model, as its compiled form does."""
        return self.plain(self.run(input, run))

    def run(self, input: Any, run: Callable[..., Any] | None = None) -> Any:
        """Call the model, and return the part of its output that the loss gets, unconverted."""
        args, kwargs = self._arguments(input)
        output = (self._model if run is None else run)(*args, **kwargs)
        return output if self._field is None else self._pick(output, self._field)

    @property
    def takes_labels(self) -> bool:
        return LABELS in self._signature.parameters

    def _arguments(self, input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments of `forward`. A tuple or a dict is unpacked, unless `forward` can only take it whole."""
        ways: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((input,), self._keywords)]
        if isinstance(input, Mapping):
            unlabelled = {key: value for key, value in input.items() if key != LABELS}  # those are for the loss
            ways[:0] = [((), {**self._keywords, **fields}) for fields in (input, unlabelled)]
        elif isinstance(input, list | tuple):
            ways.insert(0, (tuple(input), self._keywords))
        problems = []
        for args, kwargs in ways:
            try:
                self._signature.bind(*args, **kwargs)
                return args, kwargs
            except TypeError as error:
                problems.append(error)
        raise StagewiseError(
            f"model.module: {type(self._model).__name__}.forward({', '.join(self._signature.parameters)}) cannot take "
            f"the data's input {describe(input)}: {problems[0]}. Make the input a tuple of its arguments, or a dict "
            "with their names; constant ones go in model.keywords."
        )

    def _pick(self, output: Any, name: str) -> Any:
        fields = fields_of(output)
        if fields is None:
            fields = dict(zip(getattr(output, "_fields", ()), output, strict=False)) if _is_sequence(output) else {}
        if _is_sequence(output) and name.isdigit() and int(name) < len(output):
            return output[int(name)]
        if name not in fields:
            raise StagewiseError(
                f"model.output={name}: the model's output, {describe(output)}, has no such part. "
                + suggest(name, map(str, fields))
            )
        return fields[name]

    def plain(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if (fields := fields_of(value)) is not None:
            if dataclasses.is_dataclass(value):
                self._classes[path] = type(value)
            return {key: self.plain(item, (*path, key)) for key, item in fields.items()}
        if _is_sequence(value):
            return sequence_like(value, [self.plain(item, (*path, index)) for index, item in enumerate(value)])
        return value

    def restore(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if not self._classes:
            return value
        if _is_sequence(value):
            return sequence_like(value, [self.restore(item, (*path, index)) for index, item in enumerate(value)])
        if not isinstance(value, Mapping):
            return value
        fields = {key: self.restore(item, (*path, key)) for key, item in value.items()}
        kind = self._classes.get(path, dict)
        if issubclass(kind, Mapping):
            return fields if kind is dict else kind(**fields)
        restored: Any = object.__new__(kind)  # __post_init__ has run once already
        for key, item in fields.items():
            object.__setattr__(restored, key, item)
        return restored


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)
