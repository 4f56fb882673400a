"""Brings one host from an ssh login to a running agent: the launcher's side of bootstrap.py."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.cluster.topologies.ssh.client import Login
from stagewise.cluster.topologies.ssh.files import File, Tree, tree_of
from stagewise.cluster.topologies.ssh.packages import Packages, pip_wheel
from stagewise.errors import StagewiseError, counted, in_bytes, listing, printable
from stagewise.net.channel import ChannelClosed, SocketChannel

_PIECE_BYTES = 1 << 20
_LEAST_PATIENCE = 60.0  # a home on a network disk can be slow
_WAITING_SECONDS = 2.0
_NO_PYTHON = "stagewise-no-python"
_NO_INDEX = re.compile(
    r"(?i)failed to (fetch|download|establish)|request failed|dns error|connection|not found in the|"
    r"No matching distribution"
)
_WORTH_SHOWING = re.compile(r"Resolved|Downloading|Prepared|Installed|Installing|Waiting|Building")


@dataclass(frozen=True)
class Payload:
    library: Tree
    code: Future[Tree]  # the user's files, once they may leave
    packages: Packages
    python: str | None  # topology.python


class Preparation:
    """Sends the files, finds or builds a Python, and starts the agent. `tell` gets lines for the user."""

    def __init__(self, login: Login, payload: Payload, heartbeat: float, tell: Callable[[str], None]) -> None:
        self._login, self._payload, self._tell, self._host = login, payload, tell, login.host
        self._patience = max(heartbeat, _LEAST_PATIENCE)

    def log_in(self) -> None:
        source = Path(__file__).with_name("bootstrap.py").read_bytes()
        self._login.run(self._starting_line(len(source)))
        self._channel = SocketChannel(self._login.stream, self._patience)
        with contextlib.suppress(OSError):
            self._login.stream.sendall(source)
        self._reply()

    def _starting_line(self, size: int) -> str:
        given = self._payload.python
        named = ["~/" + shlex.quote(given[2:]) if given.startswith("~/") else shlex.quote(given)] if given else []
        pythons = " ".join([*named, "python3", shlex.quote(sys.executable), "python"])
        check, load = (
            "import sys; sys.exit(sys.version_info < (3, 8))",
            f"import sys; exec(sys.stdin.buffer.read({size}))",
        )
        return (
            f'for p in {pythons}; do "$p" -c "{check}" </dev/null >/dev/null 2>&1 && '
            f'exec "$p" -I -c "{load}" {self._patience}; done; echo {_NO_PYTHON} >&2'
        )

    def start_agent(self) -> None:
        payload = self._payload
        python = self._find_python() or self._build_python()
        library, of_library = self._send(payload.library)
        while not wait([payload.code], _WAITING_SECONDS).done:
            self._call("wait")
        directory, of_code = self._send(code := payload.code.result())
        size = sum(payload.library[name].size for name in of_library) + sum(code[name].size for name in of_code)
        parts = [printable(listing(of_code, most=12))] * bool(of_code)
        parts += [f"{counted(len(of_library), 'file')} of stagewise"] * bool(of_library)
        sent = f"{' and '.join(parts)} ({in_bytes(size)})" if parts else "no file, since none has changed"
        self._tell(f"{self._host}: using {printable(python)}; sent {sent}.")
        self._call("start", python=python, library=library, directory=directory)

    def _find_python(self) -> str | None:
        given, packages = self._payload.python, self._payload.packages
        for python in [given] if given else [sys.executable, *self._call("built", pins=packages.pins)]:
            found = self._call("describe", python=python, packages=packages.names)
            objection = packages.objection(found["version"], found["packages"]) if found else "cannot be run"
            if not objection:
                if differences := packages.differences(found["packages"]):
                    self._tell(f"{self._host} has {printable(listing(differences))}.")
                return found["path"]
            if given:
                raise StagewiseError(
                    f"topology.python={given}: on {self._host}, it {printable(objection)}. Name another, or drop the "
                    "key, and the run builds one."
                )
        return None

    def _build_python(self) -> str:
        packages, pip = self._payload.packages, None
        self._tell(f"{self._host} has no Python with the packages that this job needs. Building one there, once.")
        if not self._call("can_get_uv") and (wheel := pip_wheel()):
            self._tell(f"{self._host}: sending {wheel.name}, since it has neither uv nor pip.")
            pip = f"{self._send(tree_of({wheel.name: wheel}))[0]}/{wheel.name}"
        constraints = packages.constraints()
        return self._call("build", pythons=packages.pythons, pins=packages.pins, constraints=constraints, pip=pip)

    def _send(self, tree: Tree) -> tuple[str, list[str]]:
        """Send the files that the host lacks. Return the tree's folder on the host, and the names of those files."""
        files = {file.digest: file for file in tree.values()}
        lacking = self._call("lacking", sizes={digest: file.size for digest, file in files.items()})
        if lacking:
            with contextlib.suppress(ChannelClosed):  # the reply says why
                self._request("store", digests=lacking)
                for digest in lacking:
                    self._send_file(files[digest])
            self._reply()
        folder, sent = self._call("plant", digests={name: file.digest for name, file in tree.items()}), set(lacking)
        return folder, [name for name, file in tree.items() if file.digest in sent]

    def _send_file(self, file: File) -> None:
        digest = hashlib.sha256()
        with contextlib.suppress(OSError), file.path.open("rb") as stream:
            while piece := stream.read(_PIECE_BYTES):
                digest.update(piece)
                self._channel.send(piece)
        if digest.hexdigest() != file.digest:
            shown = os.path.relpath(file.path)
            raise StagewiseError(
                f"{shown} has changed since the run began, so {self._host} cannot get it. Start again."
            )
        self._channel.send(b"")

    def _call(self, name: str, **arguments: object) -> Any:
        with contextlib.suppress(ChannelClosed):
            self._request(name, **arguments)
        return self._reply()

    def _request(self, name: str, **arguments: object) -> None:
        self._channel.send(json.dumps({"call": name, "arguments": arguments}).encode())

    def _reply(self) -> Any:
        try:
            while "progress" in (reply := json.loads(self._channel.receive())):
                self._channel.send(b"")
                for line in filter(_WORTH_SHOWING.match, reply["progress"].splitlines()):
                    self._tell(f"  {self._host}: {printable(line)}")
        except (ChannelClosed, ValueError) as error:
            raise self.ended_early(error) from None
        if "error" in reply:
            raise self._failure(reply["kind"], printable(reply["error"]), printable(reply["home"]))
        return reply["result"]

    def ended_early(self, cause: object) -> StagewiseError:
        last = self._login.last_words()
        if any(_NO_PYTHON in line for line in self._login.output):
            return StagewiseError(
                f"topology.hosts: {self._host} has no python3 of version 3.8 or later. Install one there, or give "
                "its path as topology.python."
            )
        return StagewiseError(f"topology.hosts: {self._host} was lost while it was being set up: {last or cause}")

    def _failure(self, kind: str, text: str, home: str) -> StagewiseError:
        elsewhere = "set STAGEWISE_CACHE there to another folder."
        if kind == "full":
            return StagewiseError(f"{self._host}: the disk of {home} is full. Free some space, or {elsewhere}")
        if kind == "file":
            return StagewiseError(f"{self._host}: {home} cannot be used: {text}. Mend that, or {elsewhere}")
        start = re.search(r"(?im)^\W*error\b|\N{MULTIPLICATION SIGN}", text)
        said = " ".join(text[start.start() if start else 0 :].split())[:400]
        fix = "install stagewise and your packages there yourself, and name that Python as topology.python."
        if _NO_INDEX.search(text):
            return StagewiseError(
                f"{self._host} has no package index with what this job needs ({said}). Name a mirror or a folder of "
                f"wheels in its pip.conf (index-url, or find-links with no-index); or {fix}"
            )
        return StagewiseError(f"{self._host}: a Python could not be built ({said}). Mend that, or {fix}")
