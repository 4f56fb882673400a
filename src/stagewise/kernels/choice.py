"""Finds the fastest way to multiply matrices on this host's CPU, by a short measurement that the host caches."""

import json
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

from stagewise._compat.dispatch import onednn_linear
from stagewise.errors import StagewiseError
from stagewise.kernels.products import AUTOCAST_TYPES
from stagewise.messages.protocol import Kernels
from stagewise.storage.cache import cached

_ROWS, _INPUTS, _OUTPUTS = 192, 512, 1024  # a micro-batch through a small transformer's layer
_ROUNDS = 7
_CLEARLY_FASTER = 1.05
_MUCH_SLOWER = 1.5
_CPU_INFO = Path("/proc/cpuinfo")


def choose_kernels(wanted: str, precision: str) -> Kernels:
    """Choose the kernels for `trainer.kernels` and `trainer.precision`. Neither the model nor the cut has a say."""
    if wanted == "default":
        return Kernels()
    if wanted == "onednn" and not torch.backends.mkldnn.is_available():
        raise StagewiseError(
            "trainer.kernels=onednn, but this torch was built without oneDNN. Use trainer.kernels=auto."
        )
    seconds = cached(
        ("kernels", precision, torch.__version__, _processor()),
        lambda folder: (folder / "seconds").write_text(json.dumps(_measure(precision))),
        lambda folder: json.loads((folder / "seconds").read_text()),
    )
    onednn = wanted == "onednn" or seconds.get("onednn", seconds["default"]) * _CLEARLY_FASTER < seconds["default"]
    # Where the CPU has wider vectors than AVX2, the libraries use them and blocked.c does not.
    blocked = wanted == "auto" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return Kernels(onednn, seconds.get(precision, 0) > _MUCH_SLOWER * seconds["default"], blocked)


def _processor() -> list[str]:
    """Identify the CPU. A cluster's nodes share the home folder, and so the cache, but their CPUs may differ."""
    text = _CPU_INFO.read_text().partition("\n\n")[0] if _CPU_INFO.exists() else ""
    return [platform.machine(), *re.findall(r"^(?:model|flags|Features|CPU part).*", text, re.MULTILINE)]


def _measure(precision: str) -> dict[str, float]:
    """Return each kernel's best time on one thread, by that thread's own clock, which leaves other programs out."""
    ways = {"default": _passes(functional.linear, torch.float32)}
    if torch.backends.mkldnn.is_available():
        ways["onednn"] = _passes(onednn_linear, torch.float32)
    if precision in AUTOCAST_TYPES:
        ways[precision] = _passes(functional.linear, AUTOCAST_TYPES[precision])
    best, threads = dict.fromkeys(ways, float("inf")), torch.get_num_threads()
    torch.set_num_threads(1)
    for number in range(_ROUNDS):
        for name, way in ways.items():
            if number < 2 or best[name] < 4 * best["default"]:  # a hopeless way would take seconds
                began = time.thread_time()
                way()
                best[name] = min(best[name], time.thread_time() - began)
    torch.set_num_threads(threads)
    return best


def _passes(linear: Callable[..., object], dtype: torch.dtype) -> Callable[[], object]:
    """Return a function that runs the matrix products of a forward and a backward pass."""
    rows, weight, gradient = (
        torch.full(shape, 0.1, dtype=dtype) for shape in ((_ROWS, _INPUTS), (_OUTPUTS, _INPUTS), (_ROWS, _OUTPUTS))
    )
    return lambda: (linear(rows, weight, None), linear(gradient, weight.T, None))
