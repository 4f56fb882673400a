"""Stores an optimizer's state by parameter, so that a checkpoint can be resumed under any cut."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from stagewise.common.tree import flatten, unflatten
from stagewise.errors import StagewiseError
from stagewise.messages.protocol import TrainingState
from stagewise.storage.checkpoints import OPTIMIZER_SEPARATOR
from stagewise.training.optim.running import Running
from stagewise.training.optim.update import Update

_RAW = "(raw)"  # the parameter's own value, where the weights are its average
_NESTED = "(nested)"  # followed by a number: a tensor nested in the parameter's other state
_FURTHER = "(further)"  # under an instance's first parameter: all its parameters' names, and its state dict
_RUNNING = "(running)"  # what the instance keeps in its groups and attributes

States = dict[str, dict[str, Any]]  # by the parameter's name


class OptimizerRecord:
    """The optimizer's state for saving: each layer's `tensors` by stored name, and other `values` for the manifest."""

    def __init__(self, update: Update) -> None:
        self.tensors: dict[str, dict[str, Tensor]] = {}
        self.values: dict[str, Any] = {}
        for instance in update.optimizers:
            owned = [name for name in instance.parameters if name in update.homes]
            running = {} if instance.is_torchs else instance.running.current()
            for name in owned:
                state = dict(instance.state_of(name))
                if name in update.average.aside:
                    state[_RAW] = update.average.aside[name]
                if name == owned[0] and ((further := instance.further_state()) is not None or update.scope != "worker"):
                    state[_FURTHER] = [list(instance.parameters), further]
                # Another cut may give a worker any of these parameters, and not the first.
                if running and (name == owned[0] or update.scope == "worker"):
                    state[_RUNNING] = running
                self._add(name, update.homes[name], state)

    def _add(self, name: str, layer: str, state: dict[str, Any]) -> None:
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        if rest := {key: value for key, value in state.items() if key not in tensors}:
            try:
                self.values[name], nested = flatten(rest)
            except StagewiseError as error:
                raise StagewiseError(f"the optimizer's state cannot be saved, just as {error}") from None
            tensors |= {f"{_NESTED}{number}": tensor for number, tensor in enumerate(nested)}
        stored = {f"{name}{OPTIMIZER_SEPARATOR}{key}": value for key, value in tensors.items()}
        self.tensors.setdefault(layer, {}).update(stored)


def restore_optimizer(
    update: Update,
    resumed: TrainingState,
    stored: Iterable[str],
    read: Callable[[str], Tensor],
    inexact: Callable[[str], None],
) -> None:
    states = _read_states(update.parameters, resumed.optimizer_values, stored, read)
    further = _fit_instances(update, states, inexact)
    if resumed.saved_for_evaluation:
        update.begin_in_evaluation()
    for instance in update.optimizers:
        running: Running = {}
        for name, parameter in instance.parameters.items():
            state = states.pop(name)
            if _RAW in state:
                update.average.aside[name] = state.pop(_RAW).to(parameter.device)
            running = state.pop(_RUNNING, running)
            if state:
                instance.set_state(name, state)
        if (whole := further.get(tuple(instance.parameters))) is not None:
            instance.load_further_state(whole)
        instance.restore_schedule(resumed.schedule_state, resumed.step)
        instance.running.restore(running)


def _read_states(
    parameters: Mapping[str, Tensor], values: Mapping[str, Any], stored: Iterable[str], read: Callable[[str], Tensor]
) -> States:
    states: States = {name: {} for name in parameters}
    for key in stored:
        name, separator, entry = key.rpartition(OPTIMIZER_SEPARATOR)
        if separator and name in states:
            states[name][entry] = read(key)
    for name, state in states.items():
        device, count = parameters[name].device, sum(key.startswith(_NESTED) for key in state)
        nested = [state.pop(f"{_NESTED}{number}") for number in range(count)]
        if name in values:
            state |= unflatten(values[name], [tensor.to(device) if tensor.dim() else tensor for tensor in nested])
    return states


def _fit_instances(update: Update, states: States, inexact: Callable[[str], None]) -> dict[tuple[str, ...], Any]:
    """Group the parameters into optimizer instances as the checkpoint did, and return the stored state dicts."""
    stored = {tuple(names): whole for state in states.values() for names, whole in [state.pop(_FURTHER, ((), None))]}
    is_needed = any(whole is not None for whole in stored.values()) or any(
        instance.further_state() is not None for instance in update.optimizers
    )
    if not (states and is_needed):
        return {}
    groupings = [names for names in stored if set(names) == states.keys()]
    if not groupings and update.scope != "model":
        groupings = [names for names in stored if names and set(names) <= states.keys()]
    if sorted(name for names in groupings for name in names) != sorted(states):
        inexact(
            "The optimizer keeps state of its own, which this checkpoint holds for other sets of parameters than this "
            "run's, so that part would start afresh. Resume with the partition and the model.freeze that wrote it."
        )
        return {}
    update.make_optimizers([list(names) for names in groupings])
    return stored
