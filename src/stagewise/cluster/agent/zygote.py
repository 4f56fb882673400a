"""A process that imports torch once, and forks each worker from itself in a fraction of a second.

Unlike multiprocessing's fork server, it never imports the user's main script, gives each worker its own log pipe and
process group, and kills them all when its owner dies, even by SIGKILL.

A request is three descriptors: the worker's control socket, its log pipe, and a status socket. On the last, the
zygote writes the worker's pid and later its exit status; when the owner shuts it down, the worker is killed.
"""

import atexit
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from stagewise.cluster.agent.spawning import start_apart, starts_by_exec

# Lets macOS fork, and keeps torch from starting CUDA, which no fork survives, when it only asks for GPUs.
FORK_SAFETY = {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Zygote:
    """Starts the process that has torch imported, and asks it to fork workers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._guessed_environment: dict[str, str] | None = None  # set while no run has asked for the process
        atexit.register(self.stop)

    def start_ahead(self) -> None:
        """Start on the guess that a run will follow, so that torch is imported while the config is composed."""
        if self._running is None:
            self.warm_up()
            self._guessed_environment = dict(os.environ)

    def stop_if_unused(self) -> None:
        if self._guessed_environment is not None:
            self.stop()

    def warm_up(self) -> None:
        if not starts_by_exec():
            self._requests()

    def _requests(self) -> socket.socket:
        with self._lock:
            if self._guessed_environment != dict(os.environ):  # torch reads some variables as it is imported
                self.stop_if_unused()
            self._guessed_environment = None
            if self._running is None or self._running[0].poll() is not None:
                requests, zygote_end = socket.socketpair()
                with zygote_end:
                    process = start_apart("stagewise.cli.zygote_main", "main", [zygote_end.fileno()], FORK_SAFETY)
                self._running = process, requests
            return self._running[1]

    def fork(self, descriptors: list[int]) -> None:
        """Fork a worker with its control socket, log pipe and status socket."""
        with contextlib.suppress(OSError):  # a dead zygote shows on the status socket
            socket.send_fds(self._requests(), [b"w"], descriptors)

    def stop(self) -> None:
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2 if self._guessed_environment is None else 0)
            process.kill()  # it may still be importing
            process.wait()


ZYGOTE = Zygote()


def serve(requests: socket.socket, work: Callable[[socket.socket], None]) -> NoReturn:
    """Run the zygote: fork a worker for each request, and report its pid and exit status."""
    children: dict[int, socket.socket] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    selector = selectors.PollSelector()
    selector.register(requests, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is woken:
                woken.recv(4096)
            elif key.fileobj is not requests:
                selector.unregister(key.fileobj)
                _kill(key.data)
            elif descriptors := socket.recv_fds(requests, 1, 3)[1]:
                control, log, status = descriptors
                if (pid := os.fork()) == 0:
                    os.close(status)
                    _become_worker(work, control, log, [requests, woken, waker, *children.values()])
                os.close(control)
                os.close(log)
                children[pid] = socket.socket(fileno=status)
                selector.register(children[pid], selectors.EVENT_READ, pid)
                _tell(children[pid], pid)
            else:
                for pid in children:
                    _kill(pid)
                    os.waitpid(pid, 0)
                os._exit(0)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with contextlib.suppress(OSError):
                os.killpg(ended[0], signal.SIGKILL)  # its data loaders
            with children.pop(ended[0]) as line, contextlib.suppress(KeyError):
                _tell(line, os.waitstatus_to_exitcode(ended[1]))
                selector.unregister(line)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have its own group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _tell(status: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        status.sendall(f"{number}\n".encode())


def _become_worker(
    work: Callable[[socket.socket], None], control: int, log: int, inherited: list[socket.socket]
) -> NoReturn:
    code = 1
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in inherited:
            other.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.set_inheritable(control, False)
        atexit._clear()  # noqa: SLF001
        work(socket.socket(fileno=control))
        atexit._run_exitfuncs()  # noqa: SLF001
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
