"""Chooses where a run keeps the user's code on this host, and copies there what the config leads to."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stagewise.cluster.imports import all_own_files
from stagewise.cluster.job import Job
from stagewise.cluster.provenance import restore_code
from stagewise.storage import kept_code

KEPT_CODE = ".code"


@contextlib.contextmanager
def keeping_code(job: Job) -> Iterator[None]:
    """Make workers that start in this context import the user's files as they are now, or when first found."""
    with _folder_for(job) as folder, kept_code.kept_in(folder):
        restore_code(job, folder)
        for file in all_own_files(job.spec):
            kept_code.keep(file)
        yield


def keeping_code_of(root: Path | None, identity: str) -> contextlib.AbstractContextManager[None]:
    """Give each job of a server fresh copies of the user's files. A job that dials again keeps its copies."""
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return kept_code.kept_in(root / name) if root else contextlib.nullcontext()


@contextlib.contextmanager
def _folder_for(job: Job) -> Iterator[Path]:
    if name := _name_under_launcher(job):
        folder = job.run_dir / KEPT_CODE / name
        if not job.continuing:
            shutil.rmtree(folder, ignore_errors=True)
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="stagewise-code-", ignore_cleanup_errors=True) as temporary:
        descriptor = os.open(temporary, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH)  # systemd's cleaner of old files passes a locked folder by
            yield Path(temporary)
        finally:
            os.close(descriptor)


def _name_under_launcher(job: Job) -> str | None:
    """Return a name that only this process and its restarts by Slurm or torchrun share, or None if it has none."""
    environment = os.environ
    if environment.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        return f"torchrun-{socket.gethostname()}-{os.getppid()}-{environment.get('LOCAL_RANK', 0)}"
    if "SLURM_JOB_ID" in environment:
        # Tasks that stagewise started use the copies of the process that started them.
        task = "0" if job.is_locked else environment.get("SLURM_PROCID", "0")
        return f"slurm-{environment['SLURM_JOB_ID']}-{task}"
    return None
