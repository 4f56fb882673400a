"""Calls reward functions as TRL does, and blames a failure on its function and its row."""

import asyncio
import contextlib
import copy
import inspect
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stagewise.common.extras import library
from stagewise.common.tracebacks import describe_exception
from stagewise.config.instantiate import locate
from stagewise.data.chats.conversation import Prompt
from stagewise.data.samples import Array
from stagewise.errors import StagewiseError, counted, listing
from stagewise.messages.control import Stopped

_KEY = "objective.rewards"


def reported_names(paths: Sequence[str]) -> list[str]:
    """Return the name of each function's figure. It includes the module's only if two would be alike."""
    names = [path.rpartition(".")[2] for path in paths]
    names = names if len(set(names)) == len(names) else [path.replace(".", "_") for path in paths]
    return [f"reward_{name}" for name in names]


class Rewards:
    """The user's reward functions, by their import paths."""

    def __init__(self, paths: Sequence[str]) -> None:
        try:
            self._functions = {path: locate(path, _KEY) for path in paths}
        except StagewiseError as error:
            raise StagewiseError(str(error).replace(f"{_KEY}._target_=", f"{_KEY}: ", 1)) from None
        self._loop = asyncio.Runner()  # one for all calls, since a function may keep connections open in it
        self.logged: defaultdict[str, list[float]] = defaultdict(list)  # by the last call's `log_metric`

    def __call__(
        self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]], **state: Any
    ) -> Array:
        """Return a row for each answer, with each function's reward, or NaN where it gave None."""
        pairs = zip(prompts, texts, strict=True)
        columns = {name: [prompt.columns[name] for prompt in prompts] for name in prompts[0].columns}
        columns |= {
            "prompts": [prompt.given for prompt in prompts],
            "completions": [
                text if isinstance(prompt.given, str) else [{"role": "assistant", "content": text}]
                for prompt, text in pairs
            ],
            "completion_ids": list(tokens),
        }
        self.logged.clear()
        hooks = {
            "trainer_state": library().TrainerState(**state),
            "log_metric": lambda name, value: self.logged[str(name)].append(float(value)),
            "log_extra": lambda *_, **__: None,
        }
        places = [prompt.place for prompt in prompts]
        return np.array([self._checked(path, columns, hooks, places) for path in self._functions], float).T

    def _checked(
        self, path: str, columns: dict[str, list[Any]], hooks: dict[str, Any], places: list[str]
    ) -> list[float]:
        def call(answers: Sequence[int]) -> Any:
            # A function may change its arguments, but a group shares its row, and the tokens are trained on next.
            copies = {name: [copy.deepcopy(values[n]) for n in answers] for name, values in columns.items()}
            result = self._functions[path](**copies | hooks)
            result = self._loop.run(result) if inspect.iscoroutine(result) else result
            return list(result) if isinstance(result, Iterator) else result  # a generator raises only when it is read

        rows = listing(dict.fromkeys(places), most=3)
        try:
            result = call(range(len(places)))
        except (Exception, SystemExit) as error:
            raise Stopped(
                f"the reward {path} failed on {_first_to_fail(call, places) or rows}:\n{describe_exception(error)}", 0
            ) from None
        values = None
        with contextlib.suppress(TypeError):
            values = None if isinstance(result, str | dict) else list(result)
        if values is None or len(values) != len(places):
            gave = reprlib.repr(result) if values is None else counted(len(values), "value")
            raise Stopped(
                f"the reward {path} gave {gave} for the {counted(len(places), 'answer')} to {rows}. It must give a "
                "list with a number or None for each.",
                0,
            )
        return [_number(value, path, place) for value, place in zip(values, places, strict=True)]


def _first_to_fail(call: Callable[[Sequence[int]], Any], places: list[str]) -> str | None:
    """Call the function again on each row's answers, and return the place of the first row on which it raises."""
    for place in dict.fromkeys(places):
        try:
            call([number for number, other in enumerate(places) if other == place])
        except (Exception, SystemExit):
            return place
    return None


def _number(value: Any, path: str, place: str) -> float:
    if value is None:
        return math.nan
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise Stopped(
        f"the reward {path} gave {reprlib.repr(value)} for an answer to {place}. It must give a finite number, or None "
        "where it does not apply.",
        0,
    )
