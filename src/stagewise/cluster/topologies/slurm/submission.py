"""On a login node: write the job's script, and submit it."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.cluster.job import Job
from stagewise.cluster.takeover import Takeover
from stagewise.cluster.topologies.slurm.advice import for_refusal
from stagewise.cluster.topologies.slurm.commands import call
from stagewise.cluster.topologies.slurm.following import follow
from stagewise.cluster.topologies.slurm.frozen import freeze
from stagewise.cluster.topologies.slurm.queued import JobId
from stagewise.cluster.topologies.slurm.script import OUTPUT, batch_script, sbatch_flags, split_flags
from stagewise.config.instantiate import check_imports
from stagewise.config.schema import Spec
from stagewise.config.stored_run import open_run, with_stored_base
from stagewise.errors import StagewiseError, shown_path
from stagewise.huggingface.folder import find_folder
from stagewise.messages.events import Events
from stagewise.storage.lock import locked
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import BATCH_SCRIPT


def write_only(job: Job, events: Events) -> RunResult:
    with _written(job, events) as script:
        command = ["sbatch", *_overriding_flags(job), shown_path(script)]
    events.note(f"Wrote the script. To submit it: {shlex.join(command)}")
    return RunResult(job.run_dir, "written")


def run(job: Job, events: Events) -> RunResult:
    if not job.spec.topology.setup:  # else the nodes may have modules that this host lacks
        sys.path.insert(0, str(Path.cwd()))
        check_imports(job.spec)
    with _written(job, events) as script:
        answer = call("sbatch", "--parsable", *_overriding_flags(job), str(script))
        if answer.returncode:
            complaint = answer.stderr.strip()
            raise StagewiseError(f"Slurm refused {shown_path(script)}: {complaint}\n{for_refusal(complaint)}")
    job_id = JobId.parse(answer.stdout.strip().splitlines()[-1])
    job_id.record(job.run_dir)
    events.note(f"Submitted job {job_id} ({shown_path(script)}). Its output goes to {shown_path(job.run_dir / OUTPUT)}")
    submitted = RunResult(job.run_dir, "submitted")
    return follow([job.run_dir], events, echo=True)[0] if job.spec.topology.wait and job.number is None else submitted


@contextlib.contextmanager
def _written(job: Job, events: Events) -> Iterator[Path]:
    """Write the script and yield its path. If the block fails, an earlier run gets its directory back."""
    split_flags(job.spec.topology.srun_flags, "srun")
    script, model_folder = job.run_dir / BATCH_SCRIPT, _fetch_model(job, events)
    with contextlib.ExitStack() as cleanup:
        with locked(job.run_dir):  # held only this long, since the job may start before sbatch returns
            takeover = Takeover(job, events)
            cleanup.callback(takeover.undo)
            takeover.make_room()
            script.write_text(batch_script(job.spec, job.run_dir, freeze(job, model_folder)))
        yield script
        takeover.confirm()


def _overriding_flags(job: Job) -> list[str]:
    """Return the flags again if SBATCH_ variables are set, which override a script but not the command line."""
    if not any(name.startswith("SBATCH_") for name in os.environ):
        return []
    return [word for _, flag in sbatch_flags(job.spec, job.run_dir) for word in flag]


def _stored_start(spec: Spec) -> dict[str, Any]:
    """Return the description of the run that this one starts from. The job itself says what is wrong with that run."""
    with contextlib.suppress(StagewiseError):
        return open_run(given).description if (given := spec.trainer.resume or spec.model.weights) else {}
    return {}


def _fetch_model(job: Job, events: Events) -> Path | None:
    """Download the model here and return its folder, since compute nodes often have no internet."""
    name, topology = job.spec.model.name, job.spec.topology
    if not name or Path(name).expanduser().exists():
        return None
    events.note(f"Fetching {name} here, so that the nodes need no internet.")
    for client in ("httpx", "httpx2"):  # Hydra's logging would print a line for each request
        logging.getLogger(client).setLevel(logging.WARNING)
    spec = with_stored_base(job.spec, _stored_start(job.spec), resumes=bool(job.spec.trainer.resume))
    try:
        return find_folder(name, spec.model.revision)
    except StagewiseError as error:
        if not (topology.setup or topology.dry_run):  # the job may run with what this host lacks
            raise
        events.warn(f"{error}\nThe job will try for itself.")
        return None
