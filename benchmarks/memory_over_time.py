"""Each process's resident memory over a long run, on every backend.

python benchmarks/memory_over_time.py
"""

import time
from pathlib import Path

import psutil

from common import scratch
from support.runs import TRAIN, Command, arguments, read_json, steps_done

STEPS, MARKS = 5000, (500, 2500, 4900)

for backend in ("rpc", "gloo", "grpc"):
    with scratch() as name:
        directory = Path(name)
        overrides = [f"backend={backend}", f"trainer.steps={STEPS}", "trainer.checkpoint_every=250", "optimizer=adamw"]
        command, sizes = Command([*TRAIN, *arguments(directory, *overrides)], directory), []
        for mark in MARKS:
            while steps_done(directory / "run") < mark and command.process.poll() is None:
                time.sleep(0.2)
            pids = [command.process.pid, *(worker["pid"] for worker in read_json(directory / "run", "workers.json"))]
            sizes.append([psutil.Process(pid).memory_info().rss / 2**20 for pid in pids])
        command.finish()
    for who, own in zip(("launcher", "worker 0", "worker 1"), zip(*sizes, strict=True), strict=True):
        print(
            f"{backend} {who}: "
            + ", ".join(f"{size:.1f} MB at step {mark}" for size, mark in zip(own, MARKS, strict=True))
        )
