"""The system's ssh: one login to a host, and what to tell the user when that fails."""

import collections
import contextlib
import math
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import threading
import time

from stagewise.cluster.topologies.ssh.framing import SAY_THE_END, Unframer
from stagewise.cluster.topologies.ssh.user_config import SshConfig, destination
from stagewise.common.threads import in_a_thread
from stagewise.errors import StagewiseError, printable

_CONNECT_SECONDS = 8  # unless the user's config has a ConnectTimeout
_SHELL_SECONDS = 10
_RETRY_SECONDS = (0.25, 0.5, 1.0, 2.0, 2.0, 4.0)
_FOR_EVER_SECONDS = 1e6
_DROPPED = r"_exchange_identification|Connection (closed|reset) by \S+ port"
_IF_SLOW = "If it is only slow, raise ConnectTimeout in ~/.ssh/config."
_MARK = "stagewise-logged-in"
# Every shell reads this alike, csh and fish too, and it holds none of the user's text. That follows on its input.
_COMMAND = f"exec sh -c 'echo {_MARK}; read -r line; eval \"$line\"'"
_OPTIONS = {
    "BatchMode": "yes",
    "ClearAllForwardings": "yes",
    "ControlMaster": "no",  # the user's shared connection is used, but ours never becomes one: we kill it
    "RemoteCommand": "none",
    "ServerAliveCountMax": "4",
}
# The first pattern that matches ssh's output gives the cause and the fix.
_CAUSES = {
    r"IDENTIFICATION HAS CHANGED|has changed and you have requested": (
        "its host key is not the one in known_hosts. If it was meant to change, `{ssh}` says how to replace it."
    ),
    r"Host key verification failed": "its host key is not known. Run `{ssh}` once, and check and accept the key.",
    r"Permission denied \(|Permission denied, please|Too many authentication failures": (
        "the login was refused, and a run cannot ask for a password. Check the user's name, and use a key "
        "(ssh-copy-id, ssh-add) until `{ssh}` asks for nothing."
    ),
    r"Could not resolve hostname": "the name does not resolve. Check its spelling, or add it to ~/.ssh/config.",
    r"Connection refused": "the connection was refused. Start sshd there, or give its port as HOST:PORT.",
    r"timed out|No route to host|Network is unreachable": (
        "it does not answer. Check that it is up, and that `{ssh}` works from here. " + _IF_SLOW
    ),
}


class Login:
    """One login to a host. After `run`, `stream` leads to the command's input, and gives the frames of its output."""

    stream: socket.socket
    config: SshConfig

    def __init__(self, host: str, heartbeat: float) -> None:
        self.host, self._heartbeat = host, heartbeat
        self._ssh: _Ssh | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()

    def run(self, line: str) -> None:
        """Log in, and have `sh` run one line."""
        self.config = SshConfig(destination(self.host))
        options, seconds = self._limits()
        for pause in (*_RETRY_SECONDS, None):
            ssh = self._start(options)
            is_stuck = not ssh.settled.wait(seconds)
            if ssh.is_logged_in:
                break
            ssh.last_words()
            if is_stuck or pause is None or not _was_dropped(ssh.said):
                raise self._refusal(ssh, seconds if is_stuck else None)
            ssh.close()
            self._closed.wait(pause * (1 + secrets.randbelow(100) / 100))  # so that hosts do not all return at once
        self.stream = ssh.stream
        with contextlib.suppress(OSError):  # the missing answer is reported
            self.stream.sendall(os.fsencode(f"({line}); {SAY_THE_END}\n"))

    def _limits(self) -> tuple[dict[str, object], float | None]:
        """Return ssh's options, and the time for the whole login. The user's ConnectTimeout governs both."""
        options: dict[str, object] = {**_OPTIONS, "ServerAliveInterval": math.ceil(self._heartbeat / 2)}
        jumps, seconds = self.config.jump_seconds(), self.config.connect_timeout
        if seconds is None:
            seconds = options["ConnectTimeout"] = _CONNECT_SECONDS + jumps
        return options, (seconds + 1) * self.config.attempts + max(seconds, _SHELL_SECONDS) if seconds else None

    def _start(self, options: dict[str, object]) -> "_Ssh":
        flags = ["-T", "-x", *(f"-o{name}={value}" for name, value in options.items())]
        with self._lock:
            if self._closed.is_set():
                raise StagewiseError(f"The login to {self.host} was given up.")
            self._ssh = _Ssh(["ssh", *flags, *destination(self.host), _COMMAND])
            return self._ssh

    def _refusal(self, ssh: "_Ssh", waited: float | None) -> StagewiseError:
        last = ssh.last_words() or printable(ssh.stray.decode(errors="replace").strip().rpartition("\n")[2])
        typed = shlex.join(word for word in ("ssh", *destination(self.host)) if word != "--")
        quoted = f" ({last})" if last else ""
        check = f"Check that `{typed} true` ends with no question and no error."
        if known := _known_cause(ssh.said):
            cause = known.format(ssh=typed)
        elif waited:
            cause = f"after {waited:g} s, the login still waits for something{quoted}. {check} {_IF_SLOW}"
        elif _was_dropped(ssh.said):
            cause = (
                f"it dropped {len(_RETRY_SECONDS) + 1} connections in a row{quoted}. Its sshd may have too many logins "
                f"under way (MaxStartups), or bar this machine. {check}"
            )
        else:
            cause = f"it ended before a command could run{quoted}. {check}"
        return StagewiseError(f"topology.hosts: cannot ssh to {self.host}: {cause}")

    def last_words(self) -> str:
        return self._ssh.last_words() if self._ssh else ""

    @property
    def output(self) -> list[str]:
        return self._ssh.said if self._ssh else []

    def last_heard(self) -> float:
        return self._ssh.last_heard if self._ssh else 0.0

    def close(self, linger: float = 0.0) -> None:
        """Close the command's input, which ends everything on the host, and wait up to `linger` seconds for that."""
        with self._lock:
            self._closed.set()
        if self._ssh:
            self._ssh.close(linger)


def _known_cause(said: list[str]) -> str | None:
    return next((text for pattern, text in _CAUSES.items() if re.search(pattern, "\n".join(said))), None)


def _was_dropped(said: list[str]) -> bool:
    """Return whether a busy sshd closed the connection. A failing jump host looks the same, but ssh adds why."""
    text = "\n".join(said)
    return bool(re.search(_DROPPED, text)) and not _known_cause(said) and "open failed" not in text


class _Ssh:
    """A running ssh. `settled` is set once the host's `sh` waits for its line, or never will."""

    def __init__(self, command: list[str]) -> None:
        self.settled, self.is_logged_in, self.stray, self.last_heard = threading.Event(), False, b"", time.monotonic()
        self._said: collections.deque[str] = collections.deque(maxlen=40)
        self.stream, ssh_end = socket.socketpair()
        ssh_end.settimeout(_FOR_EVER_SECONDS)  # ssh makes it non-blocking, which Python allows for only with a timeout
        try:
            # With no terminal and no askpass, a jump host's ssh cannot ask either. Nor does Ctrl-C reach it.
            self._process = subprocess.Popen(
                command,
                stdin=ssh_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
        except OSError as error:
            self.stream.close()
            ssh_end.close()
            raise StagewiseError(f"topology=ssh cannot run ssh: {error.strerror}. Install OpenSSH.") from None
        self._listener = in_a_thread(self._keep_errors)
        self._sorter = in_a_thread(self._sort_output, ssh_end)

    def _keep_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            while line := lines.readline(1 << 16):
                if text := line.decode(errors="replace").strip():
                    self._said.append(printable(text[:300]))

    def _sort_output(self, ssh_end: socket.socket) -> None:
        assert self._process.stdout
        frames = Unframer()
        with ssh_end, self._process.stdout as output:
            with contextlib.suppress(OSError, ValueError):
                while not frames.has_ended and (piece := os.read(output.fileno(), 1 << 18)):
                    self.last_heard = time.monotonic()
                    framed, stray = frames.feed(piece)
                    if not self.is_logged_in:
                        self._look_for_login(stray)
                    if framed:
                        ssh_end.sendall(framed)
            with contextlib.suppress(OSError):
                ssh_end.shutdown(socket.SHUT_RDWR)
        self.settled.set()

    def _look_for_login(self, stray: bytes) -> None:
        self.is_logged_in = f"{_MARK}\n".encode() in self.stray + stray
        self.stray = (self.stray + stray)[-1000:]
        if self.is_logged_in:
            self.settled.set()

    @property
    def said(self) -> list[str]:
        return list(self._said)

    def last_words(self) -> str:
        self._listener.join(0.5)
        return self._said[-1] if self._said else ""

    def close(self, linger: float = 0.0) -> None:
        with contextlib.suppress(OSError):
            self.stream.shutdown(socket.SHUT_WR)
        self._sorter.join(linger)  # ssh itself would also wait for what a login script has left running
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # a jump host's ssh too
            self._process.wait()
        with contextlib.suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)
