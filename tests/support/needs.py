"""Tests that need root, Slurm or a download skip for users, but never in CI."""

import os
import shutil

import pytest


def need(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    need(not missing, f"needs {', '.join(missing)}; .ci/run lists the Debian packages")
