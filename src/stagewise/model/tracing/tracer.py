"""Runs a forward on real tensors, and intercepts what the code between its blocks does."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from stagewise._compat import tracing as hooks
from stagewise._compat.autograd import is_transformed, version_of
from stagewise.model.simple import is_simple
from stagewise.model.tracing import scalars
from stagewise.model.tracing.arguments import (
    Unwritable,
    form_of,
    import_path,
    is_followed,
    leaves,
    map_leaves,
    resolved,
)
from stagewise.model.tracing.audit import Witness
from stagewise.model.tracing.blocks import Openings
from stagewise.model.tracing.graph import Graph, Uncuttable
from stagewise.model.tracing.module_state import BufferWatch, attributes, differing, hook_count
from stagewise.model.tracing.provenance import Source
from stagewise.model.tracing.recording import IN_PLACE, Recording, is_torch, run_forward, user_lines
from stagewise.model.tracing.scalars import Scalar
from stagewise.model.tracing.submodule_call import MustOpen, SubmoduleCall

_SIZES = {"shape", "size", "numel", "nelement", "stride", "storage_offset"}
_FIXED_SIZES = {"dim", "ndim", "ndimension", "__len__"}
_DECISIONS = {"__bool__", "is_nonzero", "__int__", "__index__", "__float__", "__contains__", "equal", "allclose"}
_OUTSIDE_TORCH = {"numpy", "__array__", "__dlpack__"}
_UNNOTED = {"__repr__", "__format__", "__hash__", "element_size", "data_ptr", "_version", "_base", "get_device", "grad"}


class Tracer(TorchFunctionMode):
    """Sees every torch function and every submodule that one forward calls. `trace` can be called once."""

    def __init__(self, model: nn.Module, openings: Openings, witness: Witness, recording: Recording) -> None:
        super().__init__()
        self._model, self._openings, self._witness = model, openings, witness
        self._recording = recording
        self._names = {id(module): name for name, module in model.named_modules()}
        self._in_reentrant_checkpoint = False
        self._seen = _held_by(model)
        self._hooks = {name: hook_count(module) for name, module in model.named_modules()}

    def trace(self, forward: Callable[[], Any], inputs: Sequence[Tensor]) -> tuple[Graph, Any]:
        """Return the graph, and the forward's output with plain numbers in it."""
        self._recording.add_inputs(inputs)
        with self._patches(), hooks.seeming_to_export(True), self:
            output = run_forward(forward)
        return self._recording.finish(output), map_leaves(scalars.plain, output)

    @contextlib.contextmanager
    def _patches(self) -> Iterator[None]:
        call_module, apply, cond = nn.Module.__call__, vars(torch.autograd.Function)["apply"], torch.cond
        homes = {sys.modules.get(kind.__module__) for part in self._model.modules() for kind in type(part).__mro__[:-1]}
        with contextlib.ExitStack() as stack:

            def patch(owner: Any, name: str, value: Any) -> None:
                stack.enter_context(hooks.patched(owner, name, value))

            patch(nn.Module, "__call__", lambda *args, **kwargs: self._on_module(call_module, *args, **kwargs))
            patch(torch.autograd.Function, "apply", classmethod(functools.partial(self._on_apply, apply)))
            for home in filter(None, {torch, *homes}):
                if vars(home).get("cond") is cond:
                    patch(home, "cond", self._on_cond)
                for name in scalars.BUILTINS.keys() - vars(home).keys() if not is_torch(vars(home)) else ():
                    patch(home, name, scalars.BUILTINS[name])
            yield

    # Torch's functions.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._recording.call:
            return self._run_inside(self._recording.call, func, args, kwargs)
        name = _short_name(func)
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self._refuse_what_would_be_lost(func, name, given)
        plain_args, plain_kwargs = map_leaves(scalars.plain, (args, kwargs))
        versions, chance = [_version(tensor) for tensor in given], torch.get_rng_state()
        result = self._witness.compute(func, plain_args, plain_kwargs)
        is_about_sizes = name in _SIZES or name in _FIXED_SIZES
        followed = any(map(is_followed, leaves(result))) and name not in _UNNOTED
        acts = result is None and given and func.__name__ != "__get__"
        if not (followed or acts or name in _DECISIONS or name in ("item", "tolist")):
            return result  # a type, a device or a flag
        if is_about_sizes and self._recording.provenance.reference_to_held(args[0]):
            return result
        try:
            step = self._recording.step("function", _path_of(func), (args, kwargs))
        except Unwritable as why:
            raise Uncuttable(
                f"{name}() cannot be repeated on a worker: {why}", user_lines(), "Give it tensors"
            ) from None
        step.computes, step.random = not is_about_sizes, not torch.equal(chance, torch.get_rng_state())
        written = [tensor for tensor, version in zip(given, versions, strict=True) if _version(tensor) != version]
        written += given[1:3] if name == "batch_norm" else ()
        source = (
            Source.SIZES if is_about_sizes else max([Source(step.random), *self._recording.sources((args, kwargs))])
        )
        self._recording.add(step, written, source, reshaped=given[:1] if name.endswith("_") else ())
        if name in _DECISIONS or name in _FIXED_SIZES or any(type(leaf) is bool for leaf in leaves(result)):
            return self._recording.guard(step, result, source)
        return self._recording.number(
            step, result, source, stays=given[:1] if name.endswith("_") and name[0] != "_" else written
        )

    def _run_inside(self, call: SubmoduleCall, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(leaves((args, kwargs)))
        if any(isinstance(leaf, Scalar) for leaf in given):
            raise MustOpen(call.step.target, "reads a size that is not among its arguments")
        result = self._witness.compute(func, args, kwargs)
        if made := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]:
            call.note([leaf for leaf in given if isinstance(leaf, Tensor)], made)
        return result

    def _refuse_what_would_be_lost(self, func: Any, name: str, given: list[Tensor]) -> None:
        if hooks.is_in_autograd_function() or name == "register_hook":
            problem = "it has a backward pass of its own (an autograd.Function or a hook), which a trace would lose"
            raise Uncuttable(
                problem, user_lines(), "Call it as CLASS.apply(...), with the class at the top of its file"
            )
        if name == "data" and func.__name__ == "__set__":
            raise Uncuttable("it assigns to a tensor's .data, which a trace would lose", user_lines(), IN_PLACE)
        if name in ("backward", "grad") and func.__name__ != "__get__":
            raise Uncuttable("it takes gradients by itself, which cannot cross a cut", user_lines(), "Leave that out")
        if is_transformed():
            raise Uncuttable("it uses torch.vmap or torch.func between its blocks", user_lines(), "Use broadcasting")
        if name in _OUTSIDE_TORCH:
            problem = "it fails when it is traced, since a tensor's values leave torch"
            raise Uncuttable(problem, user_lines(), "Compute with torch, not with numpy")

    # Submodules, and other calls that are not traced through.

    def _on_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        name = self._names.get(id(module))
        if self._recording.call or not name:  # inside a block, the model itself, or a module that was made on the spot
            return call(module, *args, **kwargs)
        self._recording.scopes.append(name)
        if name in self._openings:
            result = call(module, *args, **kwargs)
        else:
            is_changed = any(differing(self._seen.get(key, {}), now) for key, now in _held_by(module).items())
            if is_changed or hook_count(module) != self._hooks[name]:
                raise MustOpen(name, "is changed by the code that calls it")
            result = self._call_whole("module", name, module, functools.partial(call, module), args, kwargs)
            self._seen |= _held_by(module)
        self._recording.scopes.pop()  # after an error the scopes stay, to say where it happened
        return result

    def _on_apply(self, method: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        apply = method.__get__(None, function)  # a classmethod, which newer torch has in C++
        if self._recording.call:
            return apply(*args, **kwargs)
        if function is hooks.REENTRANT_CHECKPOINT:
            run, _, *inputs = args
            has_gradient = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
            with hooks.patched(self, "_in_reentrant_checkpoint", True), torch.set_grad_enabled(has_gradient):
                return run(*inputs)
        try:
            path = f"{import_path(function)}.apply"
            return self._call_whole("function", path, None, apply, args, kwargs)
        except (Unwritable, MustOpen):
            return apply(*args, **kwargs)  # its first operation is refused, with the line

    def _call_whole(
        self, kind: Any, target: str, module: nn.Module | None, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        with hooks.unwatched():
            try:
                step = self._recording.step(kind, target, (args, kwargs))
            except Unwritable as why:
                raise MustOpen(target, f"gets an argument that cannot be sent on: {why}") from None
            step.random = module is None or not is_simple(module)
            step.recompute = self._in_reentrant_checkpoint or hooks.is_in_checkpoint()
            args, kwargs = map_leaves(scalars.plain, (args, kwargs))
            given = list(leaves((args, kwargs)))
            versions = [(leaf, _version(leaf)) for leaf in given if isinstance(leaf, Tensor)]
            buffers = BufferWatch(module or nn.Module())
            call = SubmoduleCall(step, module, given, self._recording.provenance)
        with hooks.patched(self._recording, "call", call), hooks.seeming_to_export(False):
            result = self._witness.call(step, (args, kwargs), lambda: call.run(lambda: run(*args, **kwargs)), buffers)
        with hooks.unwatched():
            if list(map(id, leaves((args, kwargs)))) != list(map(id, given)):
                call.offer_additions((args, kwargs))
            if not all(is_followed(leaf) or isinstance(leaf, bool | str | None) for leaf in leaves(result)):
                raise MustOpen(target, f"returns {form_of(result)}, which cannot be sent on")
            changed = buffers.changed()
            self._recording.add(
                step, [*changed, *(leaf for leaf, was in versions if _version(leaf) != was)], Source.DATA
            )
            self._recording.writes[id(step)] += [target] * bool(changed or call.keeps_state)
            return self._recording.number(step, result, Source.DATA, numbers_from=Source.SIZES)

    def _on_cond(self, pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
        if self._recording.call or not isinstance(pred, Tensor):
            return (true_fn if pred else false_fn)(*operands)
        pred, outcomes = pred.clone(), []
        for holds, branch in ((True, true_fn), (False, false_fn)):
            with self._recording.branch(pred, holds):
                outcomes.append(branch(*operands))
        with hooks.unwatched():
            step = self._recording.step("function", import_path(choose), ((pred, *outcomes), {}))
            self._recording.add(step, [], Source.DATA)
            return self._recording.number(step, choose(pred, *outcomes), Source.DATA)


def choose(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """Return the outcome of the branch that a torch.cond takes."""
    return if_true if condition else if_false


def _held_by(module: nn.Module) -> dict[int, dict[Any, Any]]:
    return {id(part): attributes([("", part)]) for part in module.modules()}


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _short_name(function: Any) -> str:
    """Return the function's name, or the property's name for a getter or setter."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    return getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__


@functools.cache
def _path_of(function: Any) -> str:
    name, known = getattr(function, "__name__", ""), resolve_name(function)
    for path in (f"{known}", f"torch.ops.{function}", f"torch.Tensor.{name}", f"torch.{name}", f"torch._VF.{name}"):
        if path.startswith("torch.") and resolved(path := path.replace(".", ":", 1)) == function:
            return path
    return import_path(function)
