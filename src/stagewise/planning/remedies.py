"""Finds the cheapest settings under which a model would fit."""

import dataclasses
from collections.abc import Iterator

from stagewise.planning.planner import Planner
from stagewise.planning.sizing import held_as, with_lora


def remedies(planner: Planner, room: float) -> list[list[str]]:
    """Return sets of overrides that fit workers of `room` bytes. Each needs fewer workers, and changes more."""
    found: list[list[str]] = []
    fewest, have = None, planner.spec.partition.stage_count
    for overrides, changed in _by_cost(planner):
        stages = changed.stages_that_fit(room)
        if stages and (fewest is None or stages < fewest) and (overrides or stages > have):
            found.append(overrides + [f"partition.stages={stages}"] * (stages > have))
            if (fewest := stages) <= have:
                break
    return found


def _by_cost(planner: Planner) -> Iterator[tuple[list[str], Planner]]:
    """Yield overrides and their planners, mildest first: recomputing, then an adapter, then quantizing."""
    spec, profile, overrides = planner.spec, planner.profile, list[str]()
    yield [], planner
    again = dataclasses.replace(spec, schedule=dataclasses.replace(spec.schedule, recompute=True))
    recomputing = ["schedule.recompute=true"] * (spec.action_traits.plans_for_training and not spec.schedule.recompute)
    if recomputing:
        yield recomputing, Planner(again, profile)
    matrices = [matrix for layer in profile.layers for matrix in layer.matrices if matrix.is_quantizable]
    may_adapt = spec.action_traits.plans_for_training and (spec.model.name or spec.model.weights)
    if matrices and may_adapt and not profile.has_adapter:
        profile, overrides = with_lora(profile, spec.adapter.rank), ["adapter=lora"]
    elif not any(matrix.is_frozen for matrix in matrices):
        return
    forms = ["stored", "int8", "nf4"]
    for form in forms[forms.index(spec.model.frozen_dtype) if spec.model.frozen_dtype in forms else 0 :]:
        with_form = overrides + [f"model.frozen_dtype={form}"] * (form != spec.model.frozen_dtype)
        yield with_form, Planner(spec, held_as(profile, form))
        yield with_form + recomputing, Planner(again if recomputing else spec, held_as(profile, form))
