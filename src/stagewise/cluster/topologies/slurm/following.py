"""On a login node: follow submitted jobs until they have left the queue."""

import contextlib
import queue
import time
from pathlib import Path

from stagewise.cluster.topologies.slurm.advice import FOR_WAITS, for_ending
from stagewise.cluster.topologies.slurm.queued import ENDED, FORGOTTEN, JobId, cancel, states
from stagewise.cluster.topologies.slurm.script import OUTPUT
from stagewise.common.signals import on_stop_signal
from stagewise.errors import shown_path
from stagewise.messages.events import Error, Events, RunAbandoned
from stagewise.storage import shared_disk
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import LOGS, SUMMARY

_LONGEST_POLL_SECONDS = 15.0


def follow(run_dirs: list[Path], events: Events, echo: bool) -> list[RunResult]:
    """Follow the jobs, and return their results. Ctrl-C cancels the jobs, and a second one stops waiting for that."""
    jobs = [_Followed(run_dir, events, echo) for run_dir in run_dirs]
    signals: queue.SimpleQueue[str] = queue.SimpleQueue()
    began = polled_at = time.monotonic()
    cancelled = None
    with on_stop_signal(signals.put, hangup=False):  # a job outlives the terminal that submitted it
        while waiting := [job for job in jobs if job.result is None]:
            queued = {job.id: job for job in waiting if job.state not in ENDED}
            with contextlib.suppress(queue.Empty):
                name = signals.get(timeout=0.25)
                if cancelled or not queued:
                    cancelled = name
                    break
                cancelled, began = name, time.monotonic()
                events.note(f"Cancelling job {', '.join(map(str, queued))}.")
                cancel(queued)
            # The controller is shared by the whole cluster, so it is asked ever more rarely.
            ending = any((job.run_dir / SUMMARY).exists() and job.state == "RUNNING" for job in waiting)
            now = time.monotonic()
            if now - polled_at > (1.0 if ending else min(_LONGEST_POLL_SECONDS, 0.5 + (now - began) / 20)):
                polled_at = now
                for job_id, (state, reason) in states(queued).items():
                    queued[job_id].update(state, reason)
            for job in waiting:
                job.echo_output()
                if job.state in ENDED:
                    job.look_for_result(cancelled)
    return [job.result or RunResult(job.run_dir, "interrupted", signal=cancelled) for job in jobs]


class _Followed:
    def __init__(self, run_dir: Path, events: Events, echo: bool) -> None:
        self.run_dir, self._events, self._echo = run_dir, events, echo
        self.id = JobId.of(run_dir)
        self.state = ""
        self.result: RunResult | None = None
        self._read = 0
        self._patience_ends: float | None = None

    def echo_output(self) -> None:
        if self._echo and (text := self._new_output()):
            self._events.note(text)

    def _new_output(self) -> str:
        if not self._read:
            shared_disk.refresh((self.run_dir / OUTPUT).parent)
        with contextlib.suppress(OSError), (self.run_dir / OUTPUT).open("rb") as stream:
            stream.seek(self._read)
            lines, newline, _ = stream.read().rpartition(b"\n")
            self._read += len(lines + newline)
            return lines.decode(errors="replace")
        return ""

    def update(self, state: str, reason: str) -> None:
        shown = state if reason == "None" or state != "PENDING" else f"{state} ({reason})"
        self.echo_output()
        if shown != self.state and state not in ("COMPLETING", FORGOTTEN):
            self._events.note(f"Job {self.id}: {shown}")
            if state == "PENDING" and (advice := FOR_WAITS.get(reason)):
                self._events.warn(f"Job {self.id} will not start as it is. {advice} Ctrl-C cancels it.")
        self.state = shown

    def look_for_result(self, cancelled: str | None) -> None:
        shared_disk.refresh(self.run_dir)
        self.result = RunResult.read(self.run_dir)
        if self.result and self._echo:  # the job's own output has said it all
            return
        if self.result is None:
            if self._is_worth_waiting():
                return
            self.result = self._without_summary(cancelled)
            with contextlib.suppress(OSError):
                if not shared_disk.really_exists(self.run_dir / SUMMARY):
                    self._events.emit(RunAbandoned(self.result))
        if self.result.error:
            self._events.emit(Error(f"job {self.id}: {self.result.error}"))

    def _is_worth_waiting(self) -> bool:
        if self._patience_ends is None:
            has_run = self.state in ("FAILED", FORGOTTEN) and (self.run_dir / LOGS / "run.log").exists()
            if not (has_run or self.state == "COMPLETED" or shared_disk.really_exists(self.run_dir / SUMMARY)):
                return False
            self._patience_ends = time.monotonic() + shared_disk.STALE_SECONDS
            self._events.note(f"Job {self.id} has ended. A shared disk may take a minute to show its {SUMMARY}.")
        return time.monotonic() < self._patience_ends

    def _without_summary(self, cancelled: str | None) -> RunResult:
        if cancelled or self.state == "CANCELLED":
            return RunResult(self.run_dir, "interrupted", signal=cancelled or "scancel")
        output, advice = shown_path(self.run_dir / OUTPUT), for_ending(self.state)
        tail = "".join(f"\n  {line}" for line in self._new_output().splitlines()[-8:])
        return RunResult(
            self.run_dir, "failed", f"it ended as {self.state} with no result; see {output}. {advice}{tail}"
        )
