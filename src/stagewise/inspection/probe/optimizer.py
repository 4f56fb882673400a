"""Probes the optimizer: whether it treats each parameter by itself, and where it keeps its state."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.common.seeding import derive_seed
from stagewise.common.tree import flatten, tensors_in
from stagewise.config.schema import Spec
from stagewise.planning.plan import OptimizerScope
from stagewise.training.optim.optimizer import ShardOptimizer, groups_of, in_group, patterns_of

Shapes = Mapping[str, tuple[int, ...]]

# The size of the gradients in each step. An optimizer that finds its own rate takes some steps to start, and one that
# clips shows it only where they are large.
_SCALES = (1.0,) * 30 + (1e-3,) * 5 + (1e4,) * 5
_LONGEST_SIDE, _OF_EACH_KIND, _MOST = 12, 2, 10
_TOLERANCE, _ROUNDING = 1e-4, 2e-7


@dataclass(frozen=True)
class _Course:
    """How a few parameters fared under one instance of the optimizer."""

    moves: dict[str, Tensor]  # of each parameter, a row for each step
    sizes: dict[str, Tensor]  # each parameter's norm after each step
    states: dict[str, Any]
    running: Any
    has_own_state: bool  # it has state that a checkpoint can hold only for the whole instance


def probe_optimizer(spec: Spec, shapes: Shapes) -> OptimizerScope:
    """Return the optimizer's scope, by training small parameters together and each alone. Errors propagate."""
    spec, small = dataclasses.replace(spec, lr_scheduler={}), _likenesses(spec, shapes)
    together = _train(spec, small)
    for name, shape in small.items():
        alone = _train(spec, {name: shape})
        gaps, moves = ((together.moves[name] - alone.moves[name]).norm(dim=1), alone.moves[name].norm(dim=1))
        moves_alike = bool((gaps <= _TOLERANCE * moves + _ROUNDING * alone.sizes[name]).all())
        if not (
            moves_alike and _is_close([together.states[name], together.running], [alone.states[name], alone.running])
        ):
            return "model"
    return "parameter" if together.has_own_state else "worker"


def _likenesses(spec: Spec, shapes: Shapes) -> Shapes:
    """Choose a few parameters of each group and each number of axes, under their real names."""
    patterns = [patterns_of(group) for group in groups_of(spec)]
    kinds: dict[tuple[Any, ...], list[str]] = {}
    for name, shape in shapes.items():
        groups = [in_group(name, of_group) for of_group in patterns]
        kinds.setdefault((len(shape), *groups), []).append(name)
    chosen = [names[place] for place in range(_OF_EACH_KIND) for names in kinds.values() if place < len(names)][:_MOST]
    return {name: tuple(min(side, _LONGEST_SIDE) for side in shape) for name, shape in shapes.items() if name in chosen}


def _train(spec: Spec, shapes: Shapes) -> _Course:
    sources = {name: torch.Generator().manual_seed(derive_seed("optimizer", name)) for name in shapes}
    parameters = {name: nn.Parameter(torch.randn(shape, generator=sources[name])) for name, shape in shapes.items()}
    optimizer = ShardOptimizer(spec, parameters)
    optimizer.train(True)
    values = {name: [parameter.detach().clone()] for name, parameter in parameters.items()}

    def record() -> None:
        for name, parameter in parameters.items():
            values[name].append(parameter.detach().clone())

    for step, scale in enumerate(_SCALES, 1):
        for name, parameter in parameters.items():
            noise = torch.randn(parameter.shape, generator=sources[name])
            parameter.grad = ((parameter.detach() - 0.5).tanh() + 0.3 * noise) * scale
        optimizer.step(step)
        record()
    optimizer.train(False)
    record()
    paths = {name: torch.stack(history).reshape(len(history), -1).double() for name, history in values.items()}
    running = optimizer.running.current()
    return _Course(
        moves={name: path.diff(dim=0) for name, path in paths.items()},
        sizes={name: path[1:].norm(dim=1) for name, path in paths.items()},
        states={name: optimizer.state_of(name) for name in parameters},
        running=running,
        has_own_state=optimizer.further_state() is not None or bool(tensors_in(running)),
    )


def _is_close(one: Any, other: Any) -> bool:
    (first, first_tensors), (second, second_tensors) = flatten(one), flatten(other)
    return first == second and all(
        a.shape == b.shape and (a.double() - b.double()).norm() <= _TOLERANCE * b.double().norm()
        for a, b in zip(first_tensors, second_tensors, strict=True)
    )
