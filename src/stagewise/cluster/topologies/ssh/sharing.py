"""Shares the workers out among the hosts."""

import os
import subprocess
from collections.abc import Sequence

from stagewise.messages.protocol import HostInfo


def workers_per_host(workers: int, hosts: Sequence[HostInfo], gpus: Sequence[int]) -> list[int]:
    """Return how many workers each host gets. Every host gets one, and then free GPUs are filled.

    Each further worker goes where it gets the largest share of the scarcer of cores and memory.
    """
    counts = [1] * len(hosts)
    cores, memory = sum(host.cores for host in hosts), sum(host.memory for host in hosts)

    def appeal(number: int) -> tuple[float, float, int]:
        host, sharing = hosts[number], counts[number] + 1
        on_a_gpu = gpus[number] / sharing * (gpus[number] >= sharing)
        return on_a_gpu, min(host.cores / cores, host.memory / memory) / sharing, number

    for _ in range(workers - len(hosts)):
        counts[max(range(len(hosts)), key=appeal)] += 1
    return counts


def count_gpus() -> int:
    """Count this host's visible NVIDIA GPUs with nvidia-smi. Only workers have torch, and they start later."""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    count = sum(line.startswith(b"GPU ") for line in listed.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, sum(bool(device) and not device.startswith("-") for device in visible.split(",")))
