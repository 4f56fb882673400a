"""Runs the steps of a traced forward."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise.model.builder import BuildOptions
from stagewise.model.tracing.arguments import Values, form_of, is_followed, leaves, reader
from stagewise.model.tracing.graph import Step


class TraceDoesNotHold(Exception):
    """Raised when inputs would take the forward another way. `found` is the form of a step's result, if it differs."""

    def __init__(self, step: Step, found: str | None = None) -> None:
        self.step, self.found = step, found


class Replay:
    """Some consecutive steps, bound to a model's real submodules and tensors."""

    def __init__(self, steps: Sequence[Step], kept: set[int], model: nn.Module, options: BuildOptions) -> None:
        """Bind the steps to the model. Each value is dropped after its last use, unless it is in `kept`."""
        self._model, self._device = model, options.device
        last_use = {number: place for place, step in enumerate(steps) for number in (*step.makes, *step.reads)}
        spent = defaultdict(list)
        for number in last_use.keys() - kept:
            spent[last_use[number]].append(number)
        self._steps = [(step, *self._bind(step, options), spent[place]) for place, step in enumerate(steps)]

    def _bind(self, step: Step, options: BuildOptions) -> tuple[Callable[..., Any] | None, Callable[[Values], Any]]:
        """Return what the step calls, which for a guard is nothing, and the function that makes its arguments."""
        if step.kind == "guard":
            return None, lambda _: None
        is_module = step.kind == "module"
        callee = options.runner(self._model.get_submodule(step.target)) if is_module else resolve_name(step.target)
        return callee, reader(step.arguments, self._model, options.device)

    def run(self, values: Values) -> None:
        for step, callee, read, spent in self._steps:
            if not all(bool(values.get(number)) == holds for number, holds in step.when):
                pass
            elif callee is not None:
                self._keep(step, self.call(step, callee, read(values), values), values)
            elif step.reads and values[step.reads[0]] != step.arguments:
                self.on_failed_guard(step)
            for number in spent:
                values.pop(number, None)

    def on_failed_guard(self, step: Step) -> None:
        raise TraceDoesNotHold(step)

    def call(self, step: Step, callee: Callable[..., Any], arguments: Any, values: Values) -> Any:
        args, kwargs = arguments
        if step.grad is None and step.autocast is None and not step.taps and not step.recompute:
            return callee(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if step.grad is not None:
                stack.enter_context(torch.set_grad_enabled(step.grad))
            if step.autocast and self._device.type != "meta":
                dtype = getattr(torch, step.autocast, None)
                stack.enter_context(torch.autocast(self._device.type, dtype, enabled=dtype is not None))
            outputs: defaultdict[str, list[Any]] = defaultdict(list)
            for path in {where[1] for _, where in step.taps if where[0] == "output"}:
                hook = functools.partial(_keep_output, outputs[path])
                stack.enter_context(self._inner(step, path).register_forward_hook(hook))
            if step.recompute and torch.is_grad_enabled():
                result = checkpoint(functools.partial(callee, **kwargs), *args, use_reentrant=False)
            else:
                result = callee(*args, **kwargs)
        for number, (kind, path, which, place) in step.taps:
            try:
                if kind == "argument":  # `which` is the form that the call left its arguments in
                    holder = arguments if form_of(arguments) == which else ()
                else:
                    holder = outputs[path][which] if kind == "output" else getattr(self._inner(step, path), which)
                values[number] = list(leaves(holder))[place]
            except (IndexError, AttributeError):
                raise TraceDoesNotHold(step, f"nothing from '{path or 'its arguments'}'") from None
        return result

    def _inner(self, step: Step, path: str) -> nn.Module:
        return self._model.get_submodule(step.target).get_submodule(path)

    def _keep(self, step: Step, result: Any, values: Values) -> None:
        if step.form == "whole" or (step.form == "tensor" and isinstance(result, torch.Tensor)):
            values[step.results[0]] = result
        elif (form := form_of(result)) != step.form:
            raise TraceDoesNotHold(step, form)
        else:
            values.update(zip(step.results, filter(is_followed, leaves(result)), strict=True))


def _keep_output(outputs: list[Any], module: nn.Module, inputs: Any, output: Any) -> None:
    outputs.append(output)
