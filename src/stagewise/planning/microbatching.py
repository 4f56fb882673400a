"""Chooses the number of micro-batches. More of them shorten the wait at a step's ends, but each has its own cost."""

from stagewise.config.schema import Spec
from stagewise.planning.costs import ModelProfile, estimated_times

# What a micro-batch costs whatever its size, in floating-point operations of a matrix product on a CPU:
_A_LAYER, _A_MESSAGE, _A_WEIGHT = 2e7, 5e7, 40
_MOST = 64
_WORTH_CHANGING = 0.97
_ROOM = 256 << 20  # bytes of activations, up to which micro-batches may grow beyond their usual size


def may_choose_for_speed(spec: Spec) -> bool:
    """Return whether speed may decide the count. In 16 bits, rounding each gradient makes it show in the result."""
    is_exact = spec.trainer.precision == "fp32" and spec.backend.compression == "none"
    return spec.trainer.chooses_microbatches and is_exact and spec.action_traits.plans_for_training


def best_count(spec: Spec, profile: ModelProfile) -> int:
    """Return the count that `profile` was made with, unless another is clearly faster and needs little memory."""
    usual, samples, partition = len(profile.microbatch_sizes), sum(profile.microbatch_sizes), spec.partition
    if not all(layer.work for layer in profile.layers if layer.parameters):
        return spec.trainer.microbatches
    stages, times = partition.replica_size, estimated_times(profile)
    work = usual * sum(cost.per_microbatch for cost in times) / partition.replicas
    fixed = _A_LAYER * len(times) + _A_MESSAGE * 2 * (stages - 1) + _A_WEIGHT * profile.parameter_count
    # Weight gradients that are put off fill most of the wait.
    filled = 2 * sum(cost.weights for cost in times) * usual / partition.replicas / (work or 1)
    waiting = (stages - 1) * (1 - min(filled, 2 / 3) * (spec.schedule.kind == "zero_bubble"))
    activations = usual * sum(layer.activation_bytes for layer in profile.layers) * profile.longest_ratio

    def seconds(count: int) -> float:
        per_replica = count / partition.replicas
        return (per_replica + waiting) * (work / per_replica + fixed)

    # A slow link needs many under way, and its speed is not known here.
    may_be_fewer = spec.topology.traits.one_host and not (partition.memory_gb or spec.schedule.recompute)
    counts = [
        count
        for count in range(partition.replicas, min(samples, _MOST * partition.replicas) + 1, partition.replicas)
        if (profile.is_packed or samples % count == 0)
        and (count >= usual or (may_be_fewer and activations / count <= _ROOM))
    ]
    best = min(counts, key=seconds, default=usual)
    return best if seconds(best) < _WORTH_CHANGING * seconds(usual) else spec.trainer.microbatches
