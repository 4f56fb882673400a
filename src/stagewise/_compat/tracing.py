"""What tracing a user's forward needs from Python and torch: patches, flags, and a look at each line."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

REENTRANT_CHECKPOINT = CheckpointFunction


def patched(owner: Any, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(owner, name, value, create=True)


@contextlib.contextmanager
def seeming_to_export(on: bool) -> Iterator[None]:
    """Set torch's export flags, under which libraries such as transformers skip their data-dependent shortcuts."""
    answers: dict[str, Any] = {"_is_compiling_flag": on, "_is_exporting_flag": on}
    if not hasattr(torch.compiler, "_is_compiling_flag"):  # newer torch has no way to turn its flags off for a while
        answers = {"is_compiling": lambda: on, "is_exporting": lambda: on}
    with mock.patch.multiple(torch.compiler, **answers):
        yield


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which no TorchFunctionMode sees the operations."""
    return torch._C.DisableTorchFunction()


def is_in_autograd_function() -> bool:
    """Detect an autograd Function by forward-mode gradients, which are off only there and in inference mode."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_in_checkpoint() -> bool:
    """Return whether this code runs under torch.utils.checkpoint with use_reentrant=False."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@contextlib.contextmanager
def following_lines(follow: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    earlier = sys.gettrace()
    sys.settrace(follow)
    try:
        yield
    finally:
        sys.settrace(earlier)
