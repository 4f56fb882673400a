"""One worker process, as its agent sees it."""

import contextlib
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import psutil

from stagewise.cluster.agent.spawning import spawn, starts_by_exec
from stagewise.cluster.agent.zygote import FORK_SAFETY, ZYGOTE
from stagewise.cluster.connection import Connection
from stagewise.common.threads import in_a_thread
from stagewise.errors import MEMORY_ADVICE
from stagewise.messages.protocol import Exited, Output, Setup
from stagewise.net.channel import SocketChannel

_TAIL_LINES = 12
# What a crash dump holds besides the user's own frames.
_NOISE = re.compile(
    r'^$|^Thread 0x|^Extension modules|File "<string>"|File ".*/(stagewise/[a-z_/]+|torch/.+|threading)\.py'
)


class WorkerProcess:
    """A worker. What it prints goes to the coordinator; its messages and `Exited` go to the agent's inbox."""

    def __init__(self, rank: int, uplink: Connection, main_objects: bytes, environment: dict[str, str]) -> None:
        """The worker gets this process's environment, with `environment` added."""
        self.rank = rank
        self._uplink = uplink
        self._process: psutil.Process | None = None
        self._stopped_since: float | None = None
        self._tail = b""
        self._memory_kills = _memory_kills()
        (control, worker_control), (self._status, worker_status) = socket.socketpair(), socket.socketpair()
        log, worker_log = os.pipe()
        with worker_control, worker_status:
            descriptors = [worker_control.fileno(), worker_log, worker_status.fileno()]
            if starts_by_exec():
                spawn(descriptors, FORK_SAFETY)
            else:
                ZYGOTE.fork(descriptors)
        os.close(worker_log)
        self.connection = Connection(SocketChannel(control), uplink.inbox)
        # The worker forks too, so it must keep what makes that safe.
        self.connection.send(
            Setup(rank, {**os.environ, **FORK_SAFETY, **environment}, os.getcwd(), sys.path, main_objects)
        )
        self._copier = in_a_thread(self._copy_output, log)
        self._watcher = in_a_thread(self._await_exit)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float) -> None:
        if self._process:  # else the zygote is still loading, and will kill it at birth
            self._watcher.join(seconds)
        self.connection.close()

    def seconds_stopped(self) -> float:
        """Return how long the process has been stopped. Ask the system, since a busy worker may not answer."""
        try:
            stopped = self._process and self._process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.Error:
            stopped = False
        now = time.monotonic()
        self._stopped_since = (self._stopped_since or now) if stopped else None
        return now - (self._stopped_since or now)

    def _copy_output(self, log: int) -> None:
        while output := os.read(log, 1 << 16):
            self._tail = (self._tail + output)[-20_000:]
            self._uplink.send(Output(output, rank=self.rank))
        os.close(log)

    def _await_exit(self) -> None:
        code = None
        with self._status, self._status.makefile() as lines, contextlib.suppress(ValueError, OSError):
            pid = int(lines.readline())
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pid)
            code = int(lines.readline())
        if code is None and self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
        self._copier.join(0.3)
        self._uplink.inbox.put((self.connection, Exited(self._explain(code))))

    def _explain(self, code: int | None) -> str:
        if code is None:
            return "lost the process that started it"
        if code == -signal.SIGKILL:
            if _memory_kills() > self._memory_kills:
                return f"was killed for using too much memory. {MEMORY_ADVICE} On Slurm, raise topology.memory"
            return "was killed (SIGKILL)"
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        lines = [line for line in self._tail.decode(errors="replace").splitlines() if not _NOISE.search(line)]
        return "\n  ".join([f"{how}. Its last output:", *lines[-_TAIL_LINES:]])


def _memory_kills() -> int:
    """Return how many processes Linux's out-of-memory killer has killed, for a cgroup's limit too."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
