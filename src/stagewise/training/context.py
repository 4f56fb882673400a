"""What an action is given to work with."""

import functools
from dataclasses import dataclass
from pathlib import Path

from stagewise.messages.control import Control
from stagewise.messages.protocol import RunAction, TrainingState
from stagewise.training.callbacks import CallbackList
from stagewise.training.checkpoint.checkpointer import Checkpointer
from stagewise.training.datasets import Datasets
from stagewise.training.engine import Engine
from stagewise.training.held_out import HeldOut
from stagewise.training.objective import Objective
from stagewise.training.weight_samples import WorkerSamples


@dataclass(frozen=True)
class ActionContext:
    """Worker 0's parts, once all layers are built and loaded. The other workers follow `engine.commands`."""

    engine: Engine
    objective: Objective
    checkpointer: Checkpointer
    callbacks: CallbackList
    control: Control
    datasets: Datasets
    state: TrainingState  # from the loaded checkpoint, or that of a fresh run
    run_dir: Path
    samples: WorkerSamples | None  # for action=verify
    order: RunAction  # the coordinator's message that started the action

    @functools.cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.engine.spec, self.engine.model, self.engine.plan.behaviour, self.datasets)
