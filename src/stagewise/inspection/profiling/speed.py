"""How fast this worker multiplies matrices, for estimating the time of layers that are not run."""

import statistics

import torch

from stagewise.config.schema import Spec
from stagewise.devices.selection import list_devices
from stagewise.inspection.profiling.conversion import conversion_seconds
from stagewise.kernels.choice import choose_kernels
from stagewise.kernels.products import AUTOCAST_TYPES, project, use_kernels
from stagewise.model.builder import CPU
from stagewise.pipeline.stopwatch import Stopwatch
from stagewise.planning.costs import ModelProfile
from stagewise.planning.device_assignment import Gpu
from stagewise.planning.schedule import FORWARD


def speed_here(spec: Spec, profile: ModelProfile) -> tuple[float, dict[str, float], Gpu | None]:
    """Return a worker's FLOP/s and `conversion_seconds`, for `action=plan`, and its GPU if it would have one."""
    wanted, workers, dtype = spec.partition.devices, spec.partition.workers, AUTOCAST_TYPES.get(spec.trainer.precision)
    if "cpu" not in wanted:
        inventory = list_devices()
        has_one_each = inventory.suits_auto and (len(inventory.devices) >= workers or not spec.topology.traits.one_host)
        if inventory.devices and (has_one_each or "auto" not in wanted):
            name, gpu = next(iter(inventory.devices.items()))
            sharing = -(-workers // len(inventory.devices)) if spec.topology.traits.one_host else 1
            device, dtype = torch.device(name), dtype or torch.float32
            conversion = {form: each * sharing for form, each in conversion_seconds(profile, device, dtype).items()}
            share = Gpu(gpu.identity, gpu.name, gpu.memory // sharing)
            return flops_per_second(device, dtype) / sharing, conversion, share
    kernels = choose_kernels(spec.trainer.kernels, spec.trainer.precision)
    use_kernels(kernels.onednn, kernels.upcasts, kernels.blocked)
    torch.set_num_threads(spec.trainer.threads or spec.topology.cpus or max(1, torch.get_num_threads() // workers))
    dtype = dtype if dtype and not kernels.upcasts else torch.float32
    return flops_per_second(CPU, dtype), conversion_seconds(profile, CPU, dtype), None


def flops_per_second(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Return what a matrix product of a typical size reaches here, less the share that real layers lose."""
    rows, width = (256, 512) if device == CPU else (2048, 2048)
    left, right = (torch.rand(count, width).to(device, dtype) for count in (rows, width))
    stopwatch = Stopwatch([device])
    for _ in range(7):
        stopwatch.enter(FORWARD)
        project(left, right)
    return 0.85 * 2 * rows * width * width / statistics.median(end - start for _, start, end in stopwatch.stop())
