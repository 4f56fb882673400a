"""One run, ready to be launched."""

import dataclasses
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.config.schema import Spec
from stagewise.errors import shown_path
from stagewise.storage.run_directory import ADAPTER, BEST_WEIGHTS, CHECKPOINTS, FINAL_WEIGHTS

_REPLACED_ON_RESUME = ("trainer.resume=", "hydra.run.dir=", "hydra.sweep.")


@dataclass(frozen=True)
class Job:
    """One run as the launcher sees it: its checked config, its directory, and the command that started it."""

    spec: Spec
    run_dir: Path
    command: tuple[str, ...] = ()  # the words that started it, if it came from the command line
    number: int | None = None  # in its sweep
    continuing: bool = False  # the run directory holds this same run's earlier part
    restarts: int = 0  # that the earlier part used
    main_objects: bytes = field(default=b"", repr=False)  # pickled classes from a notebook or a script
    # What Hydra would have written, by path in the run directory. None where .hydra/ is not this process's to write.
    hydra_files: dict[str, str] | None = field(default=None, repr=False)
    is_locked: bool = False  # the process that started this one holds the directory's lock
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # as the run's recipe stores it

    def resume_command(self, source: Path) -> str:
        # Outputs are added to those that are there.
        keys = ("trainer.resume", "hydra.run.dir") if self.spec.action_traits.writes_outputs else ("trainer.resume",)
        overrides = [f"{key}={_quoted(shown_path(source))}" for key in keys]
        return shlex.join(self.typed_with(overrides, _REPLACED_ON_RESUME).command)

    def typed_with(self, overrides: Sequence[str], dropping: tuple[str, ...] = ()) -> "Job":
        """Return the job with these overrides, less the words that set their keys or start with `dropping`."""
        replaced = (*dropping, *(f"{override.partition('=')[0]}=" for override in overrides))
        kept = [word for word in self.command if not word.lstrip("+").startswith(replaced)]
        return dataclasses.replace(self, command=(*kept, *overrides))

    def resumes_in_place(self) -> bool:
        return self._is_own_result(self.spec.trainer.resume)

    def reads_own_directory(self) -> bool:
        return any(
            map(self._is_own_result, (self.spec.trainer.resume, self.spec.model.weights, self.spec.adapter.weights))
        )

    def _is_own_result(self, given: str | None) -> bool:
        path, run_dir = Path(given or "").expanduser().resolve(), self.run_dir.resolve()
        inside = any(
            path.is_relative_to(run_dir / name) for name in (CHECKPOINTS, FINAL_WEIGHTS, ADAPTER, BEST_WEIGHTS)
        )
        return given is not None and (inside or path == run_dir)


def list_override(key: str, values: Iterable[str]) -> str:
    return f"{key}=[{','.join(_quoted(value, also_plain='@:') for value in values)}]"


def _quoted(value: str, also_plain: str = "") -> str:
    """Put a value in Hydra's quotes if it needs them. They go inside the shell's."""
    if all(letter.isascii() and (letter.isalnum() or letter in f"/._-{also_plain}") for letter in value):
        return value
    return '"' + value.replace('"', '\\"') + '"'
