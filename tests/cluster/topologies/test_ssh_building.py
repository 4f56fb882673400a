"""How a host builds its Python, with a uv that only notes how it was called."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from stagewise.cluster.topologies.ssh import bootstrap

from support.runs import wait_until

UV = """#!/bin/sh
echo "$1 $UV_CACHE_DIR $UV_PYTHON_INSTALL_DIR" >> {folder}/calls
case $1 in
  python) exit 2;;
  venv) for folder; do :; done; mkdir -p "$folder/bin"; ln -s {python} "$folder/bin/python";;
  pip) while [ -e {folder}/hold ]; do sleep 0.02; done;;
esac
"""
PINS = ["torch==2.13.0"]


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "uv").write_text(UV.format(folder=tmp_path, python=sys.executable))
    (tmp_path / "uv").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "scratch"))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("UV_TORCH_BACKEND", "UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR"):
        monkeypatch.delenv(name, raising=False)
    return lambda progress=print: bootstrap.build(SimpleNamespace(progress=progress), ["3.12"], PINS, [], None)


def calls(folder, kind):
    return [line.split()[1:] for line in (folder / "calls").read_text().splitlines() if line.startswith(kind)]


def test_each_build_of_torch_has_its_own_python_and_all_lies_in_the_cache(build, tmp_path, monkeypatch):
    usual = build()
    monkeypatch.setenv("UV_TORCH_BACKEND", "cpu")
    assert bootstrap.built(None, PINS) == []
    assert usual != (for_the_cpu := build()) == build() and bootstrap.built(None, PINS) == [for_the_cpu]
    monkeypatch.delenv("UV_TORCH_BACKEND")
    assert bootstrap.built(None, PINS) == [usual]
    home = tmp_path / "scratch" / "ssh-1"
    assert calls(tmp_path, "venv") == calls(tmp_path, "pip") == [[f"{home}/uv-cache", f"{home}/pythons"]] * 2


def test_hosts_with_one_home_build_once_on_a_disk_without_locks(build, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as where a lock holds only within its host
    (tmp_path / "hold").touch()
    is_waiting = threading.Event()
    with ThreadPoolExecutor() as hosts:
        try:
            first = hosts.submit(build)
            wait_until(lambda: calls(tmp_path, "pip"))
            second = hosts.submit(build, lambda text: text.startswith("Waiting") and is_waiting.set())
            wait_until(lambda: is_waiting.is_set() or len(calls(tmp_path, "pip")) > 1)
        finally:
            (tmp_path / "hold").unlink()
    assert first.result() == second.result() and len(calls(tmp_path, "pip")) == 1


def test_the_lock_of_a_dead_host_is_broken(build, tmp_path, monkeypatch):
    (lock := tmp_path / "scratch" / "ssh-1" / "environments" / "building").parent.mkdir(parents=True)
    lock.write_text("a host that died")
    monkeypatch.setattr(bootstrap, "_DEAD_SECONDS", 0.1)
    assert Path(build()).exists() and not lock.exists()
