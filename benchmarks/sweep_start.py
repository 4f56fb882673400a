"""Seconds from the end of one job of a local sweep to the first step of the next.

python benchmarks/sweep_start.py
"""

import itertools
import time
from pathlib import Path

from common import scratch, spread
from support.runs import TRAIN, Command, metrics

JOBS = 10

with scratch() as name:
    folder, seen = Path(name), {}
    seeds = ",".join(map(str, range(JOBS)))
    command = Command([*TRAIN, "-m", f"seed={seeds}", "trainer.steps=3", "hydra.sweep.dir=."], folder)
    for job, file in itertools.product(range(JOBS), ("metrics.jsonl", "summary.json")):
        path = folder / str(job) / file
        while not (path.exists() and path.stat().st_size):
            assert command.process.poll() is None, command
            time.sleep(0.005)
        seen[job, file] = time.monotonic()
    command.finish()
    later = range(1, JOBS)
    ends = [seen[job, "metrics.jsonl"] - seen[job - 1, "summary.json"] for job in later]
    starts = [end - metrics(folder / str(job))[0]["seconds"] for job, end in zip(later, ends, strict=True)]
print(f"it begins after {spread(starts)} s, and has ended after {spread(ends)} s")
