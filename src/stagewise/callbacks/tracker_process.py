"""The process that talks to a tracker's library. trackers.py starts it, and sends it a message on each line."""

import contextlib
import functools
import json
import math
import os
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from filelock import FileLock

from stagewise.callbacks.tracker_services import SERVICES, Say, Service
from stagewise.common.signals import STOP_SIGNALS
from stagewise.common.threads import in_a_thread
from stagewise.storage.files import write_json

FORMAT = 1
_BATCH_SECONDS = 1.0


class _Inbox:
    """Empties the pipe in a thread. Once nothing more will come, the process has `wait` seconds left to live."""

    def __init__(self, wait: float) -> None:
        self.status = "failed"  # unless worker 0 lives to say otherwise
        self._messages, self._ended = queue.SimpleQueue[tuple[str, dict[str, Any]]](), threading.Event()
        in_a_thread(self._read, wait)

    def _read(self, wait: float) -> None:
        with contextlib.suppress(ValueError):  # a kill may cut a line short
            for kind, content in map(json.loads, sys.stdin.buffer):
                if kind == "end":
                    self.status = content["status"]
                    break
                self._messages.put((kind, content))
        signal.alarm(math.ceil(wait) + 1)
        self._ended.set()

    def take(self) -> tuple[list[tuple[str, dict[str, Any]]], bool]:
        """Return the messages of the next moment, and whether they are the last."""
        is_last = self._ended.wait(_BATCH_SECONDS)
        return [self._messages.get() for _ in range(self._messages.qsize())], is_last


def main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the run still has its last steps to tell
        signal.signal(number, signal.SIG_IGN)
    replies = os.dup(1)
    os.dup2(2, 1)  # libraries print

    @functools.cache  # so that a lasting trouble is told once
    def say(text: str, is_trouble: bool = False) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, json.dumps([is_trouble, text]).encode() + b"\n")

    _, start = json.loads(sys.stdin.buffer.readline())
    inbox, folder = _Inbox(start["wait"]), Path(start["folder"])
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / f".{start['library']}.lock"):  # the process from before a restart may still be sending
            _track(start, folder, inbox, say)
    except Exception as error:
        _report(error, say)
    os._exit(0)  # a library's threads and exit handlers could hold the process up


def _track(start: dict[str, Any], folder: Path, inbox: _Inbox, say: Say) -> None:
    """Keep one run of the tracker for a run directory, and give it each step once, however often it is repeated."""
    path = folder / f"{start['library']}.json"
    state = json.loads(path.read_bytes()) if path.exists() else {"format": FORMAT, "id": None, "sent": {}}
    service: Service = SERVICES[start["library"]](state["id"], folder, start["config"], say, **start["options"])
    state["id"], sent, is_last = service.id, state["sent"], False
    write_json(path, state)
    while not is_last:
        messages, is_last = inbox.take()
        if not (new := [(kind, content) for kind, content in messages if content["step"] > sent.get(kind, -1)]):
            continue
        try:
            service.add_records([content for kind, content in new if kind != "samples"])
            for content in (content for kind, content in new if kind == "samples"):
                service.add_samples(content["step"], content["samples"])
        except Exception as error:  # later records may get through
            _report(error, say)
        sent |= {kind: content["step"] for kind, content in new}
        write_json(path, state)
    service.finish(inbox.status)


def _report(error: Exception, say: Say) -> None:
    traceback.print_exception(error)
    say(f"failed with {type(error).__name__}", True)  # its text may quote an address with a password


if __name__ == "__main__":
    main()
