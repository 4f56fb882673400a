"""Spares the tests' commands the import of torch, which would take a third of the tests' time.

A server imports the libraries once. When a command starts a zygote, on any test host, the server forks a process that
joins the namespaces of that zygote, takes over its environment, and runs its program, while the original waits.
stagewise itself is imported afresh, from where that host has it. Tests marked `cold_start` do without all this.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import tempfile
from pathlib import Path

import psutil

HOOK = str(Path(__file__).with_name("preloaded"))
VARIABLE = "STAGEWISE_TEST_SERVER"
TORCH = ("torch._dynamo",)
TRANSFORMERS = (*TORCH, "transformers.models.llama.modeling_llama", "transformers.models.auto.processing_auto", "peft")
_MARK, _MARK_BYTES = "STAGEWISE_TEST_MARK", 64
_libc = ctypes.CDLL(None, use_errno=True)
_libc.getenv.restype = ctypes.c_void_p


@functools.cache
def server_for(libraries):
    """Start a server that has imported `libraries`, and return its address."""
    from stagewise.cluster.agent.spawning import start_apart
    from stagewise.cluster.agent.zygote import FORK_SAFETY

    folder = tempfile.TemporaryDirectory(prefix="stagewise-server-")
    variables = {**FORK_SAFETY, "LIBRARIES": " ".join(libraries), _MARK: "-" * _MARK_BYTES}
    lifeline, held = os.pipe()
    with socket.create_server(f"{folder.name}/socket", family=socket.AF_UNIX) as listener:
        server = start_apart(__name__, "serve", [listener.fileno(), lifeline], variables)
    os.close(lifeline)
    atexit.register(_stop, server, held, folder)
    return f"{folder.name}/socket"


def _stop(server, held, folder):
    os.close(held)
    server.kill()
    server.wait()
    folder.cleanup()


def serve(listening, lifeline):
    from stagewise.common.extras import library

    gc.disable()
    for name in os.environ["LIBRARIES"].split():
        library(name)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("stagewise", "support")]:
        del sys.modules[name]
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=listening)
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                os.close(lifeline)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    _stand_in(connection)
                except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                    pass  # the original was killed while it waited
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)


def _stand_in(connection):
    """Run the program of the process at the other end, until either of the two has ended."""
    errors, requests = socket.recv_fds(connection, 1, 2)[1]
    os.dup2(errors, 2)
    os.close(errors)
    original = psutil.Process(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    words, environment = original.cmdline(), original.environ()
    if not environment:
        raise psutil.NoSuchProcess(original.pid)
    _take_the_place_of(original)
    if pid := os.fork():  # only a child enters the namespace of process ids
        os.close(requests)
        select.select([connection, os.pidfd_open(pid)], [], [])
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return
    connection.close()
    os.setsid()
    # Command.family() reads the mark from /proc, which shows the memory that the environment had at exec.
    ctypes.memmove(_libc.getenv(_MARK.encode()), mark := f"{environment.get(_MARK, '')}\0".encode(), len(mark))
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    program, path, _ = words[-3:]
    sys.argv = ["-c", path, str(requests)]
    exec(program, vars(sys.modules["__main__"]))


def _take_the_place_of(original):
    os.sched_setaffinity(0, original.cpu_affinity())
    for limit in (psutil.RLIMIT_FSIZE, psutil.RLIMIT_NOFILE, psutil.RLIMIT_AS):
        psutil.Process().rlimit(limit, original.rlimit(limit))
    links = [Path(f"/proc/{original.pid}/ns/{name}") for name in ("net", "uts", "time", "pid", "mnt")]
    others = [link for link in links if link.exists() and not link.samefile(f"/proc/self/ns/{link.name}")]
    directory, *namespaces = (os.open(path, os.O_RDONLY) for path in (f"/proc/{original.pid}/cwd", *others))
    for namespace in namespaces:
        if _libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns failed")
        os.close(namespace)
    os.fchdir(directory)
    os.close(directory)
