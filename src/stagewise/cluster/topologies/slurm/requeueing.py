"""Whether a batch job that a signal has stopped goes back into the queue."""

import dataclasses
import os
import re
import shutil

from stagewise.cluster.job import Job
from stagewise.cluster.topologies.slurm.advice import for_early_warning
from stagewise.cluster.topologies.slurm.commands import call
from stagewise.cluster.topologies.slurm.frozen import STOP_FILE
from stagewise.config.resolvers import in_batch_job, slurm_step
from stagewise.messages.events import Error, Events
from stagewise.storage import shared_disk
from stagewise.storage.checkpoints import CheckpointFolder
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import CHECKPOINTS

_IDLE_FILE = ".requeued-idle"  # marks that the job finished no step between its last start and its requeueing


class Requeueing:
    """Decides whether to requeue. Make it before the run starts, so that it can tell whether the run made progress."""

    def __init__(self, job: Job, events: Events) -> None:
        self._job, self._events = job, events
        self._folder = CheckpointFolder(job.run_dir / CHECKPOINTS)
        self._before = self._folder.newest_first()[:1] if job.continuing else []

    def consider(self, result: RunResult) -> None:
        run_dir, idle = self._job.run_dir, self._job.run_dir / _IDLE_FILE
        if not result.signal or not in_batch_job() or shared_disk.really_exists(run_dir / STOP_FILE):
            return
        if _is_being_preempted():
            self._requeue()
        elif result.signal not in ("SIGUSR1", "SIGUSR2"):
            return
        elif self._folder.newest_first()[:1] != self._before:
            idle.unlink(missing_ok=True)
            self._requeue()
        elif self._before and shared_disk.claim(idle):  # one slow start should not end a long run
            self._requeue()
        else:
            idle.unlink(missing_ok=True)
            self._give_up(result)

    def _requeue(self) -> None:
        self._events.note(f"Requeueing job {_job_id()}; it will go on in the same run directory.")
        answer = call("scontrol", "requeue", _job_id())
        if answer.returncode:
            self._events.warn(f"Slurm did not requeue the job: {answer.stderr.strip()}")

    def _give_up(self, result: RunResult) -> None:
        error = for_early_warning(self._job.spec)
        self._events.emit(Error(error))
        dataclasses.replace(RunResult.read(result.run_dir) or result, status="failed", error=error).write()


def _job_id() -> str:
    """Return this job's id for scontrol. An array's last task has the array's number, which would name all tasks."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return str(slurm_step()).partition(".")[0]


def _is_being_preempted() -> bool:
    """Detect a preemption's grace time. Before Slurm 24.05, a job that exits in it fails, and is not requeued."""
    shown = call("scontrol", "show", "job", _job_id()).stdout if shutil.which("scontrol") else ""
    return "JobState=RUNNING" in shown and re.search(r"\bPreemptTime=(?!None)", shown) is not None
