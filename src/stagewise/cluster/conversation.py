"""The user's side of action=chat. The coordinator keeps the conversation, so a worker's restart loses none of it."""

import contextlib
import io
import sys

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.worker_group import WorkerGroup
from stagewise.common.signals import on_stop_signal
from stagewise.messages import protocol
from stagewise.messages.events import Events

CLEAR, BYE = "/clear", "/bye"
_LONGEST_LINE = 1 << 22  # characters


class Conversation:
    def __init__(self, pool: HostPool, events: Events) -> None:
        self._pool, self._events = pool, events
        self._messages: list[dict[str, str]] = []
        self._turns = self._ctrl_c_count = 0
        self._is_typed = self._is_reading = False

    def hold(self, group: WorkerGroup) -> None:
        """Have worker 0 answer each line of standard input, until that ends."""
        group.await_all(protocol.Answered, "getting ready", ranks=[0])
        if not self._turns:
            self._open_input()
        with on_stop_signal(self._on_signal):
            while self._awaits_answer() or self._read_turn():
                self._ctrl_c_count = 0
                self._pool.send(protocol.Turn(0, self._turns, list(self._messages)))
                self._keep(group.await_all(protocol.Answered, "an answer", ranks=[0])[0])
        self._pool.send(protocol.Turn(0, self._turns, []))

    def _open_input(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper):
            with contextlib.suppress(io.UnsupportedOperation):  # the calling program has read from it already
                sys.stdin.reconfigure(errors="replace")
        self._is_typed = bool(sys.stdin and sys.stdin.isatty())
        if self._is_typed:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # gives `input` its line editing and history
            self._events.note(
                f"Type a message. Ctrl-C ends an answer, {CLEAR} starts afresh, and {BYE} or Ctrl-D leaves."
            )

    def _awaits_answer(self) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == "user"

    def _read_turn(self) -> bool:
        """Add the user's next message, or return False if there is none."""
        while (line := self._read_line()) is not None and line.strip() != BYE:
            if line.strip() == CLEAR:
                self._messages.clear()
                self._events.note("Starting a new conversation.")
            elif not line.strip():
                self._events.warn(f"The prompt is empty. Give it some text, or leave with {BYE}.")
            elif len(line) > _LONGEST_LINE:
                self._events.warn(f"That line has {len(line):,} characters, and may have {_LONGEST_LINE:,}.")
            else:
                self._messages.append({"role": "user", "content": line})
                self._turns += 1
                return True
        return False

    def _read_line(self) -> str | None:
        while sys.stdin:
            try:
                self._is_reading = True
                return input(">>> " if self._is_typed else "").removeprefix("\ufeff").removesuffix("\r")
            except EOFError:
                self._end_typed_line()
                break
            except KeyboardInterrupt:  # raised for any signal, since `input` would go on waiting
                self._end_typed_line()
                self._pool.pause(0.05)  # this ends the run if the signal was meant to
            finally:
                self._is_reading = False
        return None

    def _end_typed_line(self) -> None:
        self._is_reading = False
        if self._is_typed:
            self._events.emit(protocol.Streamed("\n"))

    def _on_signal(self, name: str) -> None:
        """Let Ctrl-C drop a line that is being typed, or end an answer. A second one for an answer ends the run."""
        if self._is_reading:
            if name != "SIGINT" or not self._is_typed:
                self._pool.signal(name)
            raise KeyboardInterrupt
        self._ctrl_c_count += 1
        if name == "SIGINT" and self._ctrl_c_count == 1:
            self._pool.send(protocol.Stop(0))
        else:
            self._pool.signal(name)

    def _keep(self, answered: protocol.Answered) -> None:
        if answered.refusal:
            self._messages.pop()
            self._events.warn(f"{answered.refusal} The message is left out; {CLEAR} starts afresh.")
        else:
            self._messages.append({"role": "assistant", "content": answered.text})
