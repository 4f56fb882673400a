"""How much memory a profiled model takes: its weights under other settings, its gradients and its optimizer."""

import dataclasses

from stagewise.config.schema import Spec
from stagewise.planning.costs import LayerProfile, MatrixProfile, ModelProfile
from stagewise.planning.plan import Plan, StagePlan

# Worker 0 holds each parameter of another worker three times: its value, its gradient, and a message with one of them.
MIRROR_COPIES = 3
_BYTES = {"fp32": 4.0, "bf16": 2.0, "int8": 1.0, "nf4": 0.5 + 4 / 64, "mxfp4": 0.5 + 1 / 32}


def room_of(spec: Spec, host_memory: float, sharing: int | None = None, gpu_memory: float | None = None) -> float:
    """Return the bytes that a worker may use: what the user says, or its GPU's, or an even share of its host's.

    `sharing` workers are on that host. If it is not given, they are all there, or each has a host to itself.
    """
    return (spec.partition.memory_gb or 0) * 1e9 or gpu_memory or host_memory / (sharing or _workers_here(spec))


def _workers_here(spec: Spec) -> int:
    return spec.partition.workers if spec.topology.traits.one_host else 1


def held_as(profile: ModelProfile, frozen_dtype: str) -> ModelProfile:
    def resized(matrix: MatrixProfile) -> MatrixProfile:
        is_stored = frozen_dtype == "stored" or (frozen_dtype in ("int8", "nf4") and not matrix.is_quantizable)
        stored_bytes = _BYTES[matrix.quantization] if matrix.quantization else profile.stored_bytes
        entry_bytes = stored_bytes if is_stored else _BYTES[frozen_dtype]
        form = None if entry_bytes >= _BYTES["fp32"] else frozen_dtype
        if form and is_stored:
            form = f"published {matrix.quantization}" if matrix.quantization else "bf16"
        held = dataclasses.replace(matrix, held_bytes=entry_bytes * matrix.entries, form=form)
        return held if matrix.is_frozen else matrix

    def of_layer(layer: LayerProfile) -> LayerProfile:
        matrices = tuple(map(resized, layer.matrices))
        change = sum(matrix.held_bytes for matrix in matrices) - sum(matrix.held_bytes for matrix in layer.matrices)
        return dataclasses.replace(layer, matrices=matrices, state_bytes=layer.state_bytes + round(change))

    return dataclasses.replace(profile, layers=tuple(map(of_layer, profile.layers)))


def converted_bytes(spec: Spec, memory: float, stored: int, entry_bytes: int | None) -> float:
    """Return the least that worker 0's host, of this much memory, writes to stream a model of `stored` bytes.

    `entry_bytes` is the size of an element in its files, or None if they are quantized.
    """
    model, partition = spec.model, spec.partition
    if model.offload == "never" or (entry_bytes and model.frozen_dtype not in ("int8", "nf4")):
        return 0
    here = min(_workers_here(spec), partition.replica_size)  # replicas share what is written
    held = stored * (_BYTES[model.frozen_dtype] / entry_bytes if entry_bytes else 1) * here / partition.replica_size
    return held if model.offload == "always" else max(0.0, held - here * room_of(spec, memory))


def with_lora(profile: ModelProfile, rank: int) -> ModelProfile:
    """Return the profile as if all weights were frozen, and the linear ones had LoRA adapters of this rank."""

    def of_layer(layer: LayerProfile) -> LayerProfile:
        added = sum(4 * rank * matrix.sides for matrix in layer.matrices if matrix.is_quantizable)
        matrices = tuple(dataclasses.replace(matrix, is_frozen=True) for matrix in layer.matrices)
        return dataclasses.replace(
            layer, matrices=matrices, state_bytes=layer.state_bytes + added, trainable_bytes=added
        )

    return held_as(dataclasses.replace(profile, layers=tuple(map(of_layer, profile.layers))), "stored")


def training_bytes(profile: ModelProfile, plan: Plan, stage: StagePlan) -> float:
    """Return the bytes of a stage's gradients and optimizer state. A central optimizer counts in the first stage."""
    trained = {layer.name: layer.trainable_bytes for layer in profile.layers}
    here = sum(trained[name] for name in stage.layers)
    if not plan.has_central_optimizer:
        return here * (1 + profile.optimizer_copies)
    if stage.index > 0:
        return here
    total = sum(trained.values())
    elsewhere = total - sum(trained[name] for name in plan.layers_of(0))
    return here + total * profile.optimizer_copies + elsewhere * MIRROR_COPIES
