"""A traced forward, as plain data that travels to the workers as JSON. Values are known by their numbers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from stagewise.errors import StagewiseError

FREE_THE_SIZE = "Use sizes only in arithmetic and as arguments of tensor operations, not in if, range() or int()"


@dataclass
class Step:
    """One call that the code between the blocks makes, or one condition that it relied on."""

    kind: Literal["function", "module", "guard"]
    target: str  # the function's import path, or the submodule's name
    arguments: Any  # (args, kwargs) as arguments.py writes them; for a guard, what the value that it reads was
    reads: list[int]
    results: list[int] = field(default_factory=list)  # for the result's tensors and numbers, in order
    form: str = ""  # of the result, which must be the same each time
    scopes: list[str] = field(default_factory=list)  # the submodules that were running, outermost first
    lines: str = ""  # the user's source lines, for messages
    held: list[str] = field(default_factory=list)  # parameters and buffers that it uses, beyond its submodule's own
    taps: list[tuple[int, list[Any]]] = field(default_factory=list)  # values from inside a submodule, and where
    when: list[tuple[int, bool]] = field(default_factory=list)  # in a branch of torch.cond: the conditions
    grad: bool | None = None  # None where the forward has not changed the mode
    autocast: str | None = None  # likewise; else a type's name, or "off"
    recompute: bool = False  # it ran under torch.utils.checkpoint
    random: bool = False  # it may draw random numbers
    computes: bool = True  # false for work on sizes alone

    @property
    def makes(self) -> list[int]:
        return [*self.results, *(number for number, _ in self.taps)]


@dataclass
class Graph:
    """The steps of one mode, training or evaluation. The input's tensors are the values 0, 1, ..."""

    steps: list[Step]
    output: Any  # as arguments.py writes it
    output_reads: list[int]
    output_held: list[str]


@dataclass
class TracedModule:
    training: Graph
    evaluation: Graph
    starts: dict[str, tuple[int, int]]  # each layer's name, with the place of its first step in each graph
    input_skeleton: Any
    input_types: list[str]
    notes: list[str]
    caveats: list[str]


class Misfit(StagewiseError):
    """Raised when the model fails on an input even without the tracer."""


class CannotBeCut(StagewiseError):
    """Raised when the model runs, but its forward cannot be traced."""


class Uncuttable(Exception):
    """Why a forward cannot be traced, with the user's lines and the fix."""

    def __init__(self, problem: str, lines: str, fix: str) -> None:
        super().__init__(problem)
        self.problem, self.lines, self.fix = problem, lines, fix
        self.scopes: list[str] = []  # the submodules that were being traced through

    def refusal(self, model: nn.Module) -> StagewiseError:
        return CannotBeCut(
            f"The forward of {type(model).__name__} cannot be cut: {self.problem}.\n{self.lines}{self.fix}. Or move "
            "that code into a submodule, where anything may run, or train uncut with partition=single."
        )
