"""Decides what `action=verify` compares a run with."""

import dataclasses

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.machines import Machines
from stagewise.messages.protocol import Inspection
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner


def other_run(pool: HostPool, inspection: Inspection, plan: Plan) -> tuple[Inspection, Plan] | None:
    """Return another cut with other micro-batches, if the unsplit model would not fit beside worker 0's stages."""
    spec, profile = inspection.spec, inspection.profile
    planner = Planner(spec, profile)
    needs = planner.worker_memory(plan)
    state = sum(layer.state_bytes + layer.trainable_bytes * (1 + profile.optimizer_copies) for layer in profile.layers)
    activations: float = sum(layer.activation_bytes for layer in profile.layers) * len(profile.microbatch_sizes)
    if (
        profile.is_packed and profile.tokens
    ):  # the plain loop pads, and holds all logits, their softmax and its gradient
        positions = profile.labels.size / 8
        vocabulary = max(size for shape in profile.layers[-1].state.values() for size in shape)
        activations = activations * positions / profile.tokens + 3 * 4 * positions * vocabulary
    whole = state + activations
    machines = Machines(pool, planner)
    beside = [needs[rank % plan.replica_size] for rank in machines.sharing(0)]
    if plan.replica_size == 1 or whole + sum(beside) <= machines.share(0) * len(beside):
        return None
    # Smaller micro-batches where there are any, since they need no more memory.
    count, samples = spec.trainer.microbatches, sum(profile.microbatch_sizes)
    count = 2 * count if count < samples // plan.smallest_microbatch else max(plan.replicas, samples // 2)
    if profile.behaviour.needs_one_microbatch and spec.trainer.microbatches == 1:
        count = 1
    spec = dataclasses.replace(spec, trainer=dataclasses.replace(spec.trainer, microbatches=count))
    return dataclasses.replace(inspection, spec=spec), Planner(spec, profile).nearby_plan(plan)
