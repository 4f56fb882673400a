"""job.json: a job as it was typed, so that editing configs while it waits in the queue changes nothing."""

import json
import os
import sys
from pathlib import Path

from stagewise.cluster.job import Job
from stagewise.config.schema import ModelSpec, Spec
from stagewise.config.typed import convert, field_types
from stagewise.errors import StagewiseError
from stagewise.storage.files import write_json
from stagewise.storage.run_directory import FROZEN_JOB, LOGS
from stagewise.version import VERSION

FORMAT = 1
STOP_FILE = ".stop-requested"  # the user wants this run to end, not to be requeued
RESTARTS_VARIABLE = "STAGEWISE_RESTARTS"


def freeze(job: Job, model_folder: Path | None = None) -> list[str]:
    """Write job.json, and return the command that runs it. `model_folder` is where `model.name` was downloaded to."""
    (job.run_dir / LOGS).mkdir(parents=True, exist_ok=True)
    (job.run_dir / STOP_FILE).unlink(missing_ok=True)
    spec = job.spec.plain()
    spec["topology"]["dry_run"] = False
    record = {
        "format": FORMAT,
        "stagewise": VERSION,
        "spec": spec,
        "config": job.config,
        "command": job.command,
        "directory": os.getcwd(),
        "path": sys.path,
        "model_folder": model_folder and str(model_folder),
    }
    write_json(job.run_dir / FROZEN_JOB, record)
    return [sys.executable, "-m", "stagewise.cli.slurm_task", str(job.run_dir)]


def thaw(run_dir: Path) -> Job:
    try:
        record = json.loads((run_dir / FROZEN_JOB).read_bytes())
        os.chdir(record["directory"])
    except OSError as error:
        raise StagewiseError(
            f"{error.filename}: {error.strerror} on this node. The working directory and hydra.run.dir "
            "must be on a disk that the nodes share."
        ) from None
    if record.get("format", 1) > FORMAT:
        raise StagewiseError(f"This job was queued by stagewise {record['stagewise']}, not {VERSION}. Submit it again.")
    sys.path += [entry for entry in record["path"] if entry not in sys.path]
    # Earlier releases stored what was found about the model among its keys.
    model = record["spec"]["model"] = {
        key: value for key, value in record["spec"]["model"].items() if key in field_types(ModelSpec)
    }
    if (folder := record.get("model_folder")) and Path(folder).is_dir():
        # The hub is not asked for a commit that the cache has. The folder is CACHE/MODEL/snapshots/COMMIT.
        os.environ["HF_HUB_CACHE"], model["revision"] = str(Path(folder).parents[2]), Path(folder).name
    restarts = int(os.environ.get(RESTARTS_VARIABLE, 0))
    spec, is_task = convert(Spec, record["spec"]), RESTARTS_VARIABLE in os.environ
    if is_task:  # a conversation's tasks get a terminal, by which `slurm_step` would take them for a user's shell
        os.environ.pop("SLURM_PTY_PORT", None)
    return Job(
        spec,
        run_dir,
        tuple(record["command"]),
        continuing=True,
        restarts=restarts,
        is_locked=is_task,
        config=record.get("config", {}),
    )
