"""The errors that users see, and the wording that they share."""

import difflib
import re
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
