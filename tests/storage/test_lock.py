"""The run directory's lock, also on disks that lock badly."""

import errno
import fcntl
import socket

import pytest

from stagewise.storage import lock
from stagewise.storage.lock import DirectoryInUse, locked


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [fcntl.flock, no_locks, lambda *_: None], ids=["shared", "none", "per host"])
def test_a_live_run_on_another_host_is_seen(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 2)
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(socket, "gethostname", lambda: "n1")
    with locked(tmp_path):
        monkeypatch.setattr(socket, "gethostname", lambda: "n2")
        with pytest.raises(DirectoryInUse, match=r"process \d+ on n1"), locked(tmp_path):
            pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("left", ['{"host": "n1", "pid": 1, "at": 0}', "", "[1]"])
def test_what_a_dead_run_left_blocks_nobody(tmp_path, monkeypatch, left):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "n1")
        with locked(tmp_path):
            lease = (tmp_path / ".lease").read_bytes()
    (tmp_path / ".lease").write_bytes(lease)
    (tmp_path / ".lock").write_text(left)
    with locked(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_suspended_run_keeps_its_directory_though_its_lease_is_gone(tmp_path):
    with locked(tmp_path):
        (tmp_path / ".lease").unlink()
        with pytest.raises(DirectoryInUse), locked(tmp_path):
            pass


def test_only_a_later_life_of_the_same_job_takes_a_held_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with locked(tmp_path):
        for job, requeues in (("7", "0"), ("8", "1")):
            monkeypatch.setenv("SLURM_JOB_ID", job)
            monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
            with pytest.raises(DirectoryInUse, match="Slurm job 7"), locked(tmp_path):
                pass
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        with locked(tmp_path):
            pass
