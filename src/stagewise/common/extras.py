"""Imports the optional libraries, which are slow to import, only once a run needs them."""

import importlib
import logging
import os
import sys
from typing import Any

from stagewise.common.tracebacks import describe_broken_package
from stagewise.errors import StagewiseError

_WANTED_BY = {"peft": "adapter=lora needs peft", "bitsandbytes": "model.frozen_dtype=int8 or nf4 needs bitsandbytes"}


def library(name: str = "transformers") -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    package = name.partition(".")[0]
    try:
        if package in _WANTED_BY and "bitsandbytes" not in sys.modules:  # PEFT imports it too
            _import_bitsandbytes_offline(required=package == "bitsandbytes")
        return importlib.import_module(name)
    except ImportError as error:
        raise StagewiseError(
            describe_broken_package(error)
            or f"{_WANTED_BY.get(package, 'model=huggingface needs transformers 5')} ({error}). On every host, run: "
            "pip install 'stagewise[hf]' (in a checkout: pip install -e '.[hf]')."
        ) from None


def _import_bitsandbytes_offline(required: bool) -> None:
    """Import bitsandbytes with the package `kernels` hidden, through which it would download code unasked."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    before, modules["kernels"] = modules.get("kernels"), None
    try:
        importlib.import_module("bitsandbytes")
    except ImportError:
        if required:
            raise
    finally:
        del modules["kernels"]
        modules |= {"kernels": before} if before else {}
