"""Injects seeded faults into runs, and checks that each still ends as an unbroken run does. Needs root.

python benchmarks/chaos.py --faults 100
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

from common import scratch, spread
from support.hosts import raised
from support.oracle import assert_same_run
from support.runs import (
    TRAIN,
    Command,
    arguments,
    dataset,
    layer,
    metrics,
    read_json,
    small_data,
    small_model,
    steps_done,
    wait_until,
)

FAULTS_A_RUN, STEPS, WORKERS = 4, 80, 3
PLACES = [("rpc", "local"), ("gloo", "lan"), ("grpc", "lan"), ("gloo", "local"), ("rpc", "lan"), ("grpc", "local")]
CABLES = {"n1": "eno2", "n2": "enp2s0", "n3": "ib0"}
MODEL = {
    **small_model(act=layer("Dropout", 0.2), pace=layer("Trap", "sleep", 0, 0.01)),
    "tie": [["block.0.weight", "block.4.weight"]],
}
DATA = small_data(train=dataset("Augmented"), shuffle=True)
SETTINGS = [
    *("optimizer=adamw", "lr_scheduler=cosine", f"trainer.steps={STEPS}", "trainer.checkpoint_every=3"),
    *("partition.cuts=[block.1,block.3]", "trainer.max_restarts=99", "timeouts.heartbeat=3"),
]


class Run:
    def __init__(self, directory, backend, hosts):
        directory.mkdir()
        self.hosts, self.run_dir = hosts, directory / "run"
        words = [*TRAIN, *arguments(directory, *SETTINGS, f"backend={backend}", model=MODEL, data=DATA)]
        if hosts is None:
            self.commands = [Command(words, directory)]
            return
        words += ["topology=manual", "topology.master=n1", f"topology.key_file={directory}/key"]
        self.commands = [
            Command(hosts.on(host, *words, f"topology.rank={rank}", *[f"hydra.run.dir={host}"] * bool(rank)), directory)
            for rank, host in enumerate(CABLES)
        ]

    def pids(self):
        return [worker["pid"] for worker in read_json(self.run_dir, "workers.json")]

    def inflict(self, fault, rank):
        """Returns the seconds until the run takes a step again."""
        pids, restarts = self.pids(), self.commands[0].err.count("Restarting")
        while fault == "kill in a save" and not any(self.run_dir.glob("checkpoints/*.partial")):
            assert self.commands[0].process.poll() is None, self.commands[0]
        began = time.monotonic()
        if fault == "cut":
            host, cable = list(CABLES.items())[rank]
            self.hosts.shell(host, f"ip link set {cable} down")
            wait_until(lambda: self.commands[0].err.count("Restarting") > restarts)
            self.hosts.shell(host, f"ip link set {cable} up")
        elif self.hosts:
            self.hosts.signal("STOP" if fault == "stop" else "KILL", pids[rank])
        else:
            os.kill(pids[rank], signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
        wait_until(lambda: self.pids() != pids or self.commands[0].process.poll() is not None)
        self.commands[0].await_steps(self.run_dir, steps_done(self.run_dir) + 1)
        return time.monotonic() - began

    def finish(self):
        for command in self.commands:
            command.finish()
            wait_until(lambda command=command: not command.family(), 20, "all processes to end")

    def close(self):
        for process in (process for command in self.commands for process in command.family()):
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, done, recoveries = random.Random(options.seed), Counter(), []
    with scratch() as name:
        unbroken = Run(Path(name, "unbroken"), "rpc", None)
        unbroken.finish()
        for number, (backend, place) in enumerate(itertools.cycle(PLACES)):
            if done.total() >= options.faults:
                break
            with (
                raised("lan") if place == "lan" else contextlib.nullcontext() as hosts,
                contextlib.closing(Run(Path(name, str(number)), backend, hosts)) as run,
            ):
                faults = ["kill", "stop", "kill in a save", "cut" if hosts else "kill"]
                for fault in chance.sample(faults, min(FAULTS_A_RUN, options.faults - done.total())):
                    run.commands[0].await_steps(run.run_dir, steps_done(run.run_dir) + chance.randint(1, 6))
                    seconds = run.inflict(fault, chance.randrange(WORKERS))
                    done[fault] += 1
                    recoveries += [seconds] * (place == "local" and fault != "stop")
                run.finish()
            assert [record["step"] for record in metrics(run.run_dir)] == list(range(1, STEPS + 1))
            assert_same_run(run.run_dir, unbroken.run_dir)
            print(f"{backend}, {place}: {read_json(run.run_dir, 'summary.json')['restarts']} restarts", flush=True)
    print(f"{done.total()} faults {dict(done)}: every run ended with the unbroken run's weights")
    print(f"seconds from a local kill to the next step: {spread(recoveries)}")


if __name__ == "__main__":
    main()
