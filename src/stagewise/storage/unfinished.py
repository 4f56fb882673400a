"""unfinished.json: what a run needs in order to go on, while it has no checkpoint to say so.

A training run keeps it until its first checkpoint. `action=generate` and `predict` keep it until their last output.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.storage.files import write_json
from stagewise.storage.run_directory import UNFINISHED

FORMAT = 1
INPUTS = "inputs"  # among the facts of the data: the record of the prompts or samples that get outputs
TRAINED_ON = "trained_on"  # likewise, the record of the training data
DATASETS = "datasets"  # likewise, each dataset's entry in summary.json


@dataclass(frozen=True)
class Unfinished:
    """How a run began. The last three fields are for a run that writes outputs."""

    action: str
    resume: str | None  # its own trainer.resume, as an absolute path
    inputs: dict[str, Any] | None = None
    weights: str | None = None  # their checksum
    settings: dict[str, Any] = field(default_factory=dict)  # the keys that decide the outputs

    def write(self, run_dir: Path) -> None:
        write_json(run_dir / UNFINISHED, {"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, run_dir: Path) -> "Unfinished | None":
        if not (path := run_dir / UNFINISHED).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format")) > FORMAT:
                raise StagewiseError(f"{path} has format {version}; this stagewise reads {FORMAT}. Upgrade stagewise.")
            return cls(**stored)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise StagewiseError(f"{path} is damaged. Drop trainer.resume to start anew.") from None
