"""In a batch script or an salloc shell: start the workers with srun."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import time
from pathlib import Path

from stagewise.cluster.job import Job
from stagewise.cluster.restarts import OutOfRestarts, Restarts
from stagewise.cluster.takeover import Takeover
from stagewise.cluster.topologies.slurm.advice import for_early_warning
from stagewise.cluster.topologies.slurm.commands import not_installed
from stagewise.cluster.topologies.slurm.frozen import RESTARTS_VARIABLE, STOP_FILE, freeze
from stagewise.cluster.topologies.slurm.script import split_flags
from stagewise.common.signals import on_stop_signal
from stagewise.errors import Fault, StagewiseError
from stagewise.messages.events import Events
from stagewise.storage import shared_disk
from stagewise.storage.lock import locked
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import SUMMARY, WORKERS

_PR_SET_PDEATHSIG = 1


def run(job: Job, events: Events) -> RunResult:
    split_flags(job.spec.topology.srun_flags, "srun")
    with locked(job.run_dir):
        takeover = Takeover(job, events)
        takeover.make_room()
        takeover.confirm()
        return _run_tasks(job, events, _srun_command(job, freeze(job)))


def _run_tasks(job: Job, events: Events, command: list[str]) -> RunResult:
    restarts = Restarts(job.spec.trainer.max_restarts)
    result, code = None, 0

    def run_all_tasks() -> None:
        nonlocal result, code
        (job.run_dir / SUMMARY).unlink(missing_ok=True)
        (job.run_dir / WORKERS).unlink(missing_ok=True)
        code, signals = _run_step(job, command, restarts.used)
        result = _await_summary(job.run_dir)
        if result and not result.host_lost:
            return
        if signals:
            result = RunResult(job.run_dir, "interrupted", signal=signals[0])
        elif shared_disk.really_exists(job.run_dir / WORKERS):  # tasks that never got as far would fail again
            restarts.used = result.restarts if result else restarts.used  # worker 0 may have used some itself
            raise Fault("A task died.")

    with contextlib.suppress(OutOfRestarts):
        restarts.run(run_all_tasks, lambda fault: events.warn(f"{fault} Restarting all of them ({restarts})."))
    if result is None and code == 128 + signal.SIGUSR1:  # so early that the tasks had no handlers yet
        raise StagewiseError(for_early_warning(job.spec))
    if result is None:
        raise StagewiseError(
            f"srun ended with status {code}, and worker 0 left no result. Its messages above give the cause; "
            f"the allocation must have room for {job.spec.partition.workers} tasks."
        )
    return result


def _await_summary(run_dir: Path) -> RunResult | None:
    """Read the run's summary, waiting for the shared disk if worker 0 wrote it on another node."""
    deadline = time.monotonic() + shared_disk.STALE_SECONDS * shared_disk.really_exists(run_dir / SUMMARY)
    while (result := RunResult.read(run_dir)) is None and time.monotonic() < deadline:
        time.sleep(0.25)
        shared_disk.refresh(run_dir)
    return result


def _srun_command(job: Job, work: list[str]) -> list[str]:
    topology, timeouts, environment = job.spec.topology, job.spec.timeouts, os.environ
    workers = job.spec.partition.workers
    flags = [
        _input_flag(job),
        "--export=ALL",
        "--kill-on-bad-exit=0",  # the tasks end by themselves, once worker 0 has said why
        f"--wait={math.ceil(timeouts.heartbeat + timeouts.shutdown)}",
        *(["--overlap"] if "SLURM_STEP_ID" in environment else []),
    ]
    if "SLURM_HET_SIZE" in environment:
        flags.append(f"--het-group=0-{int(environment['SLURM_HET_SIZE']) - 1}")
    else:
        nodes = min(workers, topology.nodes or int(environment.get("SLURM_JOB_NUM_NODES", 1)))
        flags += [f"--nodes={nodes}", f"--ntasks={workers}"]
        if cpus := topology.cpus or environment.get("SLURM_CPUS_PER_TASK"):
            flags.append(f"--cpus-per-task={cpus}")  # since Slurm 22.05, srun does not inherit this
        if topology.gpus:
            flags.append(f"--gpus-per-task={topology.gpus}")
    # Binding hides a neighbour's GPU, which a direct link must see. Workers share the node's out by themselves.
    is_direct = job.spec.backend.kind == "nccl" or job.spec.backend.device_maps
    if is_direct and (topology.gpus or "SLURM_GPUS_PER_TASK" in environment):
        flags.append("--gpu-bind=none")
    return ["srun", *flags, *(word for flag in split_flags(topology.srun_flags, "srun") for word in flag), *work]


def _input_flag(job: Job) -> str:
    """Give a conversation's input to worker 0's task, and with it the terminal for line editing and Ctrl-C."""
    if not job.spec.action_traits.converses:
        return "--input=none"
    return "--pty" if os.isatty(0) else "--input=0"


def _run_step(job: Job, command: list[str], restarts: int) -> tuple[int, list[str]]:
    signals: list[str] = []
    prctl = ctypes.CDLL(None).prctl
    try:
        step = subprocess.Popen(
            command,
            env={**os.environ, RESTARTS_VARIABLE: str(restarts)},
            stdin=None if job.spec.action_traits.converses else subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    except FileNotFoundError:
        raise not_installed("srun") from None

    def pass_on(name: str) -> None:
        """Pass a signal on as SIGUSR2, which srun hands to its tasks. On SIGINT or SIGTERM it would kill them."""
        signals.append(name)
        if name in ("SIGINT", "SIGTERM", "SIGHUP"):
            (job.run_dir / STOP_FILE).touch()
        step.send_signal(signal.SIGTERM if signals.count("SIGINT") > 1 else signal.SIGUSR2)

    with on_stop_signal(pass_on):
        return step.wait(), signals
