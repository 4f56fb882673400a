"""Keeps a second live run out of a run's directory.

The system's lock ends with its process, however that dies, and holds while the process is suspended. But some shared
disks lock only within a host (NFS with `nolock`, Lustre with `localflock`) or not at all, so there is a lease too.
"""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from stagewise.errors import StagewiseError, shown_path
from stagewise.storage.run_directory import LEASE, LOCK

_LEASE_SECONDS = 5.0


class DirectoryInUse(StagewiseError):
    """Another run is using the directory, or is queued to."""


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    path, job, requeues = run_dir / LOCK, os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT", "0")
    holder = _read_holder(path)
    if job and holder.get("job") == job and holder.get("requeues") != requeues:
        for name in (LOCK, LEASE):  # they are from before this job's requeueing, on a node that may have died
            (run_dir / name).unlink(missing_ok=True)
    lease = filelock.SoftFileLease(run_dir / LEASE, lease_duration=_LEASE_SECONDS, thread_local=False)
    with path.open("ab", buffering=0) as file, contextlib.ExitStack() as held:
        try:
            with contextlib.suppress(OSError):  # this disk has no locks
                if not filelock.lock_descriptor(file.fileno(), blocking=False):
                    raise _in_use(path)
            held.enter_context(lease.acquire(timeout=_LEASE_SECONDS + 1))
        except filelock.Timeout:
            raise _in_use(path) from None
        held.callback(path.unlink, missing_ok=True)
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "job": job, "requeues": requeues}
        with contextlib.suppress(OSError):  # a full disk is reported elsewhere
            file.truncate(0)
            file.write(json.dumps(owner).encode())
            os.fsync(file)  # else NFS keeps it on this host
        yield


def _read_holder(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _in_use(path: Path) -> DirectoryInUse:
    holder = _read_holder(path)
    job = f", Slurm job {holder['job']}" if holder.get("job") else ""
    who = f" (process {holder.get('pid')} on {holder.get('host')}{job})" if holder else ""
    is_remote = holder and holder.get("host") != socket.gethostname()
    return DirectoryInUse(
        f"hydra.run.dir={shown_path(path.parent)} is in use by another run{who}. Choose another, or stop that run."
        + (f" If its host has crashed, delete {shown_path(path)}." if is_remote else "")
    )
