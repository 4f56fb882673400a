"""Times phases of work as the device goes through them. A GPU lags behind the code that feeds it."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import torch

from stagewise.transport.staging import has_streams


class Stopwatch:
    """Times phases of work. On one accelerator with streams it uses events; else it waits at every phase."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._accelerators = [device for device in set(devices) if device.type != "cpu"]
        self._uses_events = len(set(devices)) == 1 and has_streams(devices[0])
        self._settle()
        self._began = time.perf_counter()
        self._origin = self.now()
        self._phases: list[tuple[Any, Any]] = [(None, self._origin)]

    @property
    def phase(self) -> Any:
        return self._phases[-1][0]

    def enter(self, phase: Any) -> None:
        """End the current phase and start `phase`, or none if that is None."""
        self._phases.append((phase, self.now()))

    def stop(self) -> list[tuple[Any, float, float]]:
        self.enter(None)
        self._settle()
        starts = [(phase, self.read(moment)) for phase, moment in self._phases]
        return [(phase, start, end) for (phase, start), (_, end) in itertools.pairwise(starts) if phase is not None]

    def read(self, moment: Any) -> float:
        """Convert a result of `now` to the clock of `time.perf_counter`. Call this after `stop`."""
        return self._began + self._origin.elapsed_time(moment) / 1000 if self._uses_events else moment

    def now(self) -> Any:
        if self._uses_events:
            device = self._accelerators[0]
            return torch.accelerator.current_stream(device).record_event(torch.Event(device, enable_timing=True))
        self._settle()
        return time.perf_counter()

    def _settle(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
