"""The errors that users see, and the wording that they share."""

import difflib
import errno
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

MEMORY_ADVICE = (
    "More stages (partition.stages), more trainer.microbatches, schedule.recompute=true or a smaller "
    "data.batch_size would help."
)


class StagewiseError(Exception):
    """Something that the user can mend. Its message is printed as it is, with no traceback."""


class Fault(StagewiseError):
    """A worker died, froze or was cut off. Unlike other errors, a restart may cure it."""


class WeightsLost(StagewiseError):
    """A file that frozen weights are streamed from has changed or vanished. What has been trained is still good."""


def explain_os_error(error: OSError, run_dir: Path, key: str = "hydra.run.dir") -> str:
    """Word an error of the system that nothing expected. It is blamed on the run's directory only if it lies there."""
    problem, is_full = (error.strerror or str(error)).rstrip("."), error.errno in (errno.ENOSPC, errno.EDQUOT)
    if error.errno == errno.EMFILE:
        return f"{problem}. Raise the limit with `ulimit -n`."
    if isinstance(error.filename, str | bytes | os.PathLike):
        path, run_dir = Path(os.fsdecode(error.filename)).absolute(), run_dir.absolute()
        if path.is_relative_to(run_dir) or run_dir.is_relative_to(path):
            return f"{path}: {problem}. {'Free space, or choose' if is_full else 'Choose'} another {key}."
        return f"{path}: {problem}.{' Free space on its disk.' if is_full else ''}"
    if is_full:  # a write does not say to which file
        return f"{problem}. Free space, or move what is on the full disk: {key}={run_dir}, or TMPDIR."
    calls = traceback.extract_tb(error.__traceback__)
    return f"{problem}, in {calls[-1].name} at {calls[-1].filename}:{calls[-1].lineno}." if calls else f"{problem}."


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `known`, or else lists them."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {listing(choices)}." if choices else "There are none to choose from."


def listing(items: Iterable[object], most: int = 16) -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def printable(text: str) -> str:
    """Escape control characters, so that text from data or from a model cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def in_time(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
