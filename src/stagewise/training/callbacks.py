"""Calls the user's callbacks, on worker 0."""

import contextlib
import copy
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.callbacks import Callback, EarlyStopping, Run
from stagewise.common.tracebacks import describe_exception
from stagewise.config.instantiate import instantiate
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, listing, suggest
from stagewise.messages.control import Control
from stagewise.messages.protocol import Note, TrainingState, Warn

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]
_RESERVED = {"loss", "val_loss", "val_accuracy"}  # these keys tell the kinds of record apart


class CallbackList:
    """Builds the config's callbacks and calls them in its order. Early stopping comes last, to see what others add."""

    def __init__(self, spec: Spec, run_dir: Path, resumed: TrainingState, control: Control) -> None:
        self._control = control
        self._run = Run(
            run_dir,
            spec.plain(),
            resumed.step,
            note=lambda text: control.send(Note(str(text))),
            warn=lambda text: control.send(Warn(str(text))),
        )
        nodes = {name: node for name, node in spec.callbacks.items() if node is not None}
        made = {name: _make(f"callbacks.{name}", node) for name, node in nodes.items()}
        self._callbacks = dict(sorted(made.items(), key=lambda item: isinstance(item[1], EarlyStopping)))
        self._announced = False
        self._started: list[str] = []
        self._states = {name: state for name, state in resumed.callbacks.items() if name in self._callbacks}
        self._is_mid_evaluation = False
        # Called with the time at which a checkpoint was complete, and the seconds that the callbacks then spent on it.
        self.after_checkpoint: Callable[[float, float], None] = lambda *_: None

    def start(self, saves: bool) -> None:
        for name, state in self._states.items():
            self._call(name, "load_state_dict", copy.deepcopy(state))
        for name in self._callbacks:
            self._call(name, "on_start", self._run)
            self._started.append(name)
        if saves:
            self.state()  # a state that cannot be saved is found now, not at the first checkpoint

    @property
    def stopped(self) -> bool:
        return self._run.stop_reason is not None

    def step(self, record: dict[str, Any]) -> dict[str, Any]:
        try:
            self._tell_of_checkpoints()
        finally:
            self._run.step = record["step"]
        return self._extend("on_step", record)

    def evaluation(self, record: dict[str, Any]) -> dict[str, Any]:
        self.last_good_state()
        self._is_mid_evaluation = True
        record = self._extend("on_evaluation", record)
        self._is_mid_evaluation = False
        return record

    def samples(self, samples: list[dict[str, Any]]) -> None:
        for name in self._callbacks:
            self._call(name, "on_samples", self._run, copy.deepcopy(samples))

    def end(self, status: str) -> None:
        """Call `on_end` of every started callback, even if one fails. A run that has failed keeps its own error."""
        errors = []
        try:
            self._tell_of_checkpoints()
        except StagewiseError as error:
            errors.append(error)
        for name in self._started:
            try:
                self._call(name, "on_end", self._run, status)
            except StagewiseError as error:
                errors.append(error)
        self._callbacks = {}
        for later in errors[status != "failed" :]:
            self._control.send(Warn(str(later)))
        if errors and status != "failed":
            raise errors[0]

    def state(self) -> dict[str, Any]:
        for name in self._callbacks:
            self._take_state(name)
        return {name: state for name, state in self._states.items() if state}

    def last_good_state(self) -> dict[str, Any]:
        """Return the states without ever failing. They leave out an interrupted evaluation, which will be repeated."""
        for name in () if self._is_mid_evaluation else self._callbacks:
            with contextlib.suppress(StagewiseError):
                self._take_state(name)
        return {name: state for name, state in self._states.items() if state}

    def _take_state(self, name: str) -> None:
        state = self._call(name, "state_dict")
        try:
            self._states[name] = json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            raise StagewiseError(
                f"callbacks.{name}: state_dict must give plain values: numbers, text, lists and dicts ({error})."
            ) from None

    def _tell_of_checkpoints(self) -> None:
        while not self._control.checkpoints.empty():
            (path, completed_at), began = self._control.checkpoints.get(), time.monotonic()
            for name in self._callbacks:
                self._call(name, "on_checkpoint", self._run, Path(path))
            self.after_checkpoint(completed_at, time.monotonic() - began)

    def _extend(self, event: str, record: dict[str, Any]) -> dict[str, Any]:
        """Let each callback add numbers to the record. Later callbacks see them, but none can change them."""
        for name in self._callbacks:
            self._call(name, event, self._run, offered := dict(record))
            record |= {key: _number(name, key, value) for key, value in offered.items() if key not in record}
        if self.stopped and not self._announced:
            self._announced = True
            self._control.send(Note(f"Stopping at step {self._run.step}: {self._run.stop_reason}."))
        return record

    def _call(self, name: str, method: str, *arguments: Any) -> Any:
        if not hasattr(self._callbacks.get(name), method):
            return None
        try:
            return getattr(self._callbacks[name], method)(*arguments)
        except StagewiseError as error:
            raise StagewiseError(f"callbacks.{name}: {error}") from None
        except (Exception, SystemExit) as error:
            raise StagewiseError(f"callbacks.{name}: {method} failed.\n{describe_exception(error)}") from error


def _make(key: str, node: dict[str, Any]) -> Any:
    callback = instantiate(node, key)
    methods = [name for name in dir(callback) if name.startswith("on_")]
    for method in set(methods) - set(_EVENTS):
        raise StagewiseError(f"{key}: {node['_target_']}.{method} would never be called. {suggest(method, _EVENTS)}")
    if not methods:
        raise StagewiseError(
            f"{key}: {node['_target_']} gave a {type(callback).__name__}, which has none of {listing(_EVENTS)}. "
            "Subclass stagewise.Callback."
        )
    return callback


def _number(name: str, key: Any, value: Any) -> float:
    try:
        if isinstance(key, str) and key not in _RESERVED and math.isfinite(value):
            return value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise StagewiseError(
        f"callbacks.{name} added {key}={value!r:.100} to a record. Add only finite numbers, under names other than "
        f"{listing(sorted(_RESERVED))}."
    )
