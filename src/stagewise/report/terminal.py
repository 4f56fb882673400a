"""What the user sees: a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

import errno
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 2.0, 30.0


class _Forgiving:
    """A stream whose failures cost a run nothing: its terminal has closed, or `| head` has had enough."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"  # chats hold letters that a terminal may lack
        self._try(lambda: self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding)))

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, call: Callable[[], object]) -> None:
        try:
            call()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # for good, and Python would try again as it exits
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=_Forgiving(sys.stdout), flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=_Forgiving(sys.stderr), flush=True)


def complain(text: object) -> None:
    print(f"error: {text}", file=_Forgiving(sys.stderr), flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table that is never wrapped or cut, so that it can be copied and searched."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class ProgressView:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self.seconds_left: float | None = None
        self._began = time.monotonic()
        self._shown_at = self._step_seconds = self._tokens = 0.0
        self._bar: Progress | None = None
        console = Console(file=cast(TextIO, _Forgiving(sys.stdout)))
        if importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_interactive:
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, refresh_per_second=4)
            self._task = self._bar.add_task("starting", total=total)
            self._bar.start()

    def step(self, step: int, loss: float, samples: int, seconds: float, further: str = "", tokens: int = 0) -> None:
        self._tokens += (tokens - self._tokens) * (0.2 if self._tokens else 1)
        self._step_seconds += (seconds - self._step_seconds) * (0.2 if self._step_seconds else 1)
        self.seconds_left = max(0, self.total - step) * self._step_seconds if self.total else None
        now = time.monotonic()
        # Lines thin out as the run grows long.
        pause = 0.1 if self._bar else min(_LONGEST_LINE_SECONDS, max(_FIRST_LINE_SECONDS, (now - self._began) / 20))
        if now - self._shown_at < pause and step != self.total:
            return
        self._shown_at = now
        text = f"step {step}{f'/{self.total}' if self.total else ''}  loss {loss:.4f}{further}"
        text += f"  {samples / max(self._step_seconds, 1e-9):,.1f} samples/s"
        text += f"  {self._tokens / max(self._step_seconds, 1e-9):,.0f} tokens/s" * bool(tokens)
        if self.seconds_left is not None:
            text += f"  {timedelta(seconds=round(self.seconds_left))} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text)
        else:
            say(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
