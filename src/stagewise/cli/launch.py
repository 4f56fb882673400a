"""Hands a job to its topology, and that topology's events to the report."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from stagewise.cluster.code_keeping import keeping_code
from stagewise.cluster.job import Job
from stagewise.cluster.provenance import finding_earlier_code, stored_main_objects
from stagewise.cluster.takeover import write_hydra_files
from stagewise.config.actions import Scope
from stagewise.config.schema import Spec
from stagewise.errors import StagewiseError, explain_os_error
from stagewise.messages.events import Events
from stagewise.report.reporter import Reporter
from stagewise.report.run import record_unattended
from stagewise.report.terminal import complain
from stagewise.storage.lock import DirectoryInUse
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import LOCK, SLURM_JOB_ID, SUMMARY, holds_a_run
from stagewise.storage.shared_disk import really_exists


def launch(job: Job) -> RunResult:
    """Run a job, and return its result. Whatever goes wrong is shown once, and returned as a failed result."""
    if any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")):
        job = dataclasses.replace(job, continuing=True)
    reporter, may_record = Reporter(), False
    try:
        may_record = job.continuing or is_unused(job.run_dir)
        job.run_dir.mkdir(parents=True, exist_ok=True)
        if not job.continuing and (job.run_dir / SLURM_JOB_ID).exists():
            from stagewise.cluster.topologies.slurm.queued import refuse_if_queued

            refuse_if_queued(job.run_dir)
        topology = importlib.import_module(f"stagewise.cluster.topologies.{_topology_for(job.spec)}")
        job = dataclasses.replace(job, main_objects=job.main_objects or stored_main_objects(job.spec))
        with finding_earlier_code(job), keeping_code(job):
            result = topology.run(job, Events(reporter.handle))
    except StagewiseError as error:
        return refuse(job.run_dir, error, may_record and not isinstance(error, DirectoryInUse), job.hydra_files)
    except OSError as error:
        return refuse(job.run_dir, explain_os_error(error, job.run_dir), may_record, job.hydra_files)
    return reporter.result or result


def _topology_for(spec: Spec) -> str:
    scope = spec.action_traits.scope
    if scope is Scope.SERVER:
        return "server"
    is_alone = scope is Scope.WEIGHTS or (scope is Scope.PLAN and not spec.partition.measure)
    return "local" if is_alone else spec.topology.kind


def await_queued(run_dirs: list[Path]) -> list[RunResult]:
    """Wait for the results of jobs that `launch` has left with the status "submitted"."""
    from stagewise.cluster.topologies.slurm.following import follow

    return follow(run_dirs, Events(Reporter().handle), echo=False)


def is_unused(run_dir: Path) -> bool:
    return not holds_a_run(run_dir) and not (run_dir / LOCK).exists()


def refuse(run_dir: Path, error: object, may_record: bool, hydra_files: dict[str, str] | None) -> RunResult:
    """Show an error, and return a failed result. Record it only in a directory that is no other run's."""
    complain(error)
    result = RunResult(run_dir, "failed", str(error))
    with contextlib.suppress(OSError):
        if may_record and os.access(run_dir, os.W_OK) and not really_exists(run_dir / SUMMARY):
            record_unattended(result)
            write_hydra_files(run_dir, hydra_files)
    return result


def exit_status(results: Sequence[RunResult]) -> int:
    statuses = {result.status for result in results}
    return 1 if "failed" in statuses else 130 if "interrupted" in statuses else 0
