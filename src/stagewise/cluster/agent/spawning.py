"""Starts a worker as a new program, where the zygote's fork is not safe.

On macOS, Metal and the look-up of proxies crash after a fork, and a socket that is passed in a message may be lost if
its sender closes it first. So there a small guard inherits the three descriptors, starts the worker by exec, and
speaks on the status socket as the zygote does. It kills the worker when its owner asks, or dies.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

from stagewise.common.signals import STOP_SIGNALS
from stagewise.common.threads import in_a_thread

# glibc's caches of small blocks keep freed tensors from being joined and used again, which costs a worker hundreds of
# megabytes. They can be turned off only as a program starts.
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
# By default, OpenMP's idle threads spin for so long that beside another busy program they starve their own team.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}
# Collecting garbage would take a fifth of the time in which torch is imported.
_IN_PYTHON = (
    "import gc, json, sys; sys.path[:] = json.loads(sys.argv[1]); gc.disable(); from {} import {} as main; "
    "gc.freeze(); gc.enable(); main(*map(int, sys.argv[2:]))"
)


def starts_by_exec() -> bool:
    return sys.platform == "darwin" or os.environ.get("STAGEWISE_START") == "exec"


def python_calling(module: str, function: str, *descriptors: int) -> list[str]:
    """Return the command that calls the function in a new Python with this one's `sys.path`."""
    return [
        sys.executable,
        "-u",
        "-c",
        _IN_PYTHON.format(module, function),
        json.dumps(sys.path),
        *map(str, descriptors),
    ]


def start_apart(
    module: str, function: str, descriptors: list[int], environment: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Start a Python in a new session with the stop signals blocked, so that none ends it or a new worker."""
    defaults = _ALLOCATOR if "OMP_WAIT_POLICY" in os.environ else _ALLOCATOR | _SHORT_SPIN
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            python_calling(module, function, *descriptors),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
            env={**defaults, **os.environ, **environment},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def spawn(descriptors: list[int], environment: Mapping[str, str]) -> None:
    """Start a worker with its control socket, log pipe and status socket."""
    in_a_thread(start_apart(__name__, "guard", descriptors, environment).wait)


def guard(control: int, log: int, status: int) -> None:
    command = python_calling("stagewise.cli.zygote_main", "work", control)
    worker = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[control], start_new_session=True)
    os.close(control)
    os.close(log)

    def kill() -> None:
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)  # with its data loaders

    def await_the_owner() -> None:
        with contextlib.suppress(OSError):
            os.read(status, 1)
        kill()

    in_a_thread(await_the_owner)
    with contextlib.suppress(OSError):
        os.write(status, f"{worker.pid}\n".encode())
    code = worker.wait()
    kill()
    with contextlib.suppress(OSError):
        os.write(status, f"{code}\n".encode())
