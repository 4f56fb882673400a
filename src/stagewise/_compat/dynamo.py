"""The settings and errors of torch.compile."""

import importlib
from collections.abc import Callable
from typing import Any

import torch


def load_dynamo() -> None:
    """Import Dynamo now. The first optimizer would otherwise do so, which takes seconds."""
    importlib.import_module("torch._dynamo")


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate as `torch.compiler.disable` does, but import Dynamo only at the first call."""
    return torch._disable_dynamo(function)


def allow_recompiling(times: int) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = times


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)
