"""The table of actions. The rest of stagewise asks what an action needs, and never for its name."""

from dataclasses import dataclass
from enum import Enum, auto


class Scope(Enum):
    """How much of a run an action sets up."""

    SERVER = auto()  # nothing: this host waits for another host's jobs
    PLAN = auto()  # worker 0 inspects the data and the model, and the plan is shown
    WEIGHTS = auto()  # worker 0 reads the weights, and writes them in another form
    NETWORK = auto()  # all workers connect, and measure their links
    MODEL = auto()  # all workers build their layers, and worker 0 calls `run` in worker/actions/NAME.py


@dataclass(frozen=True)
class ActionTraits:
    scope: Scope
    splits: tuple[str, ...] = ("train",)  # it runs on the first of these keys of `data` that is set
    needs_targets: bool = True
    needs_trained_model: bool = False
    trains: bool = False  # it changes the weights, and leaves checkpoints
    plans_for_training: bool = False  # its plan counts gradients and the optimizer's state
    verifies: bool = False  # it takes a few steps with no randomness, to compare them
    generates: bool = False  # its data is prompts, and the model continues them
    converses: bool = False  # the prompts come from standard input, one turn at a time
    writes_outputs: bool = False  # one for each sample, in order, so that it can go on after the last that it wrote
    scores: bool = False  # its result is one evaluation


ACTIONS = {
    "train": ActionTraits(Scope.MODEL, trains=True, plans_for_training=True),
    "evaluate": ActionTraits(Scope.MODEL, splits=("val",), needs_trained_model=True, scores=True),
    "predict": ActionTraits(
        Scope.MODEL,
        splits=("predict", "val", "train"),
        needs_targets=False,
        needs_trained_model=True,
        writes_outputs=True,
    ),
    "generate": ActionTraits(
        Scope.MODEL, splits=(), needs_targets=False, needs_trained_model=True, generates=True, writes_outputs=True
    ),
    "chat": ActionTraits(
        Scope.MODEL, splits=(), needs_targets=False, needs_trained_model=True, generates=True, converses=True
    ),
    "export": ActionTraits(Scope.WEIGHTS, splits=(), needs_targets=False, needs_trained_model=True, generates=True),
    "verify": ActionTraits(Scope.MODEL, plans_for_training=True, verifies=True),
    "plan": ActionTraits(Scope.PLAN, plans_for_training=True),
    "doctor": ActionTraits(Scope.NETWORK),
    "serve": ActionTraits(Scope.SERVER, splits=()),
}
