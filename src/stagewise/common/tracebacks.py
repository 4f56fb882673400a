"""Shows an exception with the user's own frames only."""

import os
import sys
import traceback
from collections.abc import Iterable

_LIBRARIES = ("stagewise", "torch", "hydra", "omegaconf", "importlib", "contextlib", "threading", "runpy")
_BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio", "torchcodec", "torchao")
_MOST_FRAMES = 12


def describe_exception(error: BaseException) -> str:
    return describe_broken_package(error) or user_frames(traceback.extract_tb(error.__traceback__)) + _summary(error)


def describe_broken_package(error: BaseException) -> str | None:
    """Name a companion of torch that failed on being imported. transformers imports any that are installed."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")) in _BUILT_FOR_ONE_TORCH:
            return (
                f"{name} is installed, but fails on being imported ({_summary(error)}). It must be built for this "
                f"torch: install both with one command, from one index. If your own code does not use it, run: "
                f"pip uninstall {name}"
            )
    return describe_broken_package(error.__cause__) if error.__cause__ else None


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


def user_frames(frames: Iterable[traceback.FrameSummary]) -> str:
    files = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES]
    hidden = tuple(file.removesuffix("__init__.py") for file in files if file)
    shipped_models = os.path.join(os.path.dirname(os.path.dirname(__file__)), "models")
    shown = [
        frame
        for frame in frames
        if frame.filename.startswith(shipped_models) or not frame.filename.startswith((*hidden, "<frozen"))
    ]
    return "".join(traceback.format_list(shown[-_MOST_FRAMES:]))
