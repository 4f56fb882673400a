"""Copies between an accelerator and the host. With pinned memory and a side stream, they overlap with computing."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stagewise.common.tree import flatten, map_tensors, unflatten
from stagewise.transport.codec import check_sendable


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without blocking if it has streams. Work queued there later waits for the copy."""
    if tensor.device == device:
        return tensor
    if not (tensor.is_cpu and tensor.layout == torch.strided and has_streams(device)):
        return tensor.to(device)
    side, computing = _side_stream(device, "up"), torch.accelerator.current_stream(device)
    with side:
        moved = pinned(tensor, device).to(device, non_blocking=True)
    computing.wait_stream(side)
    moved.record_stream(computing)
    return moved


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on the host, in memory that the device can read by itself if it is able to."""
    # Not `pin_memory`, which refuses a tensor that was expanded.
    return torch.empty_like(tensor, pin_memory=has_streams(device)).copy_(tensor)


def upload_aside(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device from a background thread. Only that thread waits, and not the device's own work."""
    if not has_streams(device):
        return tensor.to(device)
    with (side := _side_stream(device, "aside")):
        moved = tensor.to(device, non_blocking=True)
    side.synchronize()
    moved.record_stream(torch.accelerator.current_stream(device))
    return moved


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Return whether the device has streams, events and pinned memory. Metal has one stream, a plug-in maybe none."""
    if device.type in ("cpu", "meta", "mps"):
        return False
    try:
        _side_stream(device, "up").record_event(torch.Event(device)).synchronize()
        torch.empty(1, device=device).record_stream(_side_stream(device, "up"))
        torch.empty(1, pin_memory=True)
    except RuntimeError:
        return False
    return True


def all_to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in inputs or targets, which come from the CPU and may hold objects of any kind."""
    return value if device.type == "cpu" else map_tensors(lambda tensor: to_device(tensor, device), value)


@functools.cache
def _side_stream(device: torch.device, direction: str) -> torch.Stream:
    return torch.Stream(device)


class HostCopier:
    """Waits for copies to the host in a thread of its own, so that the worker never waits for its GPU."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    def fetch(self, value: Any, deliver: Callable[[Any], None], fail: Callable[[Exception], None]) -> None:
        """Start copying a value to the host for `deliver`. The caller may change its tensors once this returns."""
        skeleton, tensors = flatten(value)
        copies = [_start_download(tensor) for tensor in tensors]

        def finish() -> None:
            try:
                for _, done in copies:
                    if done:
                        done.synchronize()
                deliver(unflatten(skeleton, [copy for copy, _ in copies]))
            except Exception as error:
                fail(error)

        self._thread.submit(finish)


def _start_download(tensor: Tensor) -> tuple[Tensor, torch.Event | None]:
    check_sendable(tensor)
    snapshot = tensor.detach().clone(memory_format=torch.contiguous_format)
    if not has_streams(tensor.device):
        return snapshot.cpu().requires_grad_(tensor.requires_grad), None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    side, done = _side_stream(tensor.device, "down"), torch.Event(tensor.device, blocking=True)
    side.wait_stream(torch.accelerator.current_stream(tensor.device))
    with side:
        copy.copy_(snapshot, non_blocking=True)
    snapshot.record_stream(side)
    done.record(side)
    return copy.requires_grad_(tensor.requires_grad), done
