"""The default backend beside the others, on the small transformer and on LoRA, in alternating rounds.

python benchmarks/backends.py [--rounds 5] [--lan] [transformer] [lora]

`--lan` puts the two workers on two test hosts, so that the default backend uses TLS. It needs root.
"""

import argparse
import contextlib
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import finetune
from common import ENVIRONMENT, scratch, spread, step_seconds, train_here
from support.hosts import raised
from support.runs import TRAIN, Command
from workloads import OVERRIDES, STEPS, WARM_UP

BACKENDS = ("rpc", "grpc")


def across(hosts, directory, *overrides):
    run_dir = Path(tempfile.mkdtemp(dir=directory))
    words = [*TRAIN, *overrides, "topology=manual", "topology.master=n1", f"topology.key_file={directory}/key"]
    ranks = [
        Command(hosts.on(host, *words, f"topology.rank={rank}", f"hydra.run.dir={run_dir}"), directory, ENVIRONMENT)
        for rank, host in enumerate(("n1", "n2"))
    ]
    for rank in ranks:
        rank.finish(0, 3600)
    return run_dir


def compare(directory, name, rounds, hosts):
    job, warm_up = finetune.job(directory, finetune.chats()), finetune.WARM_UP
    if name != "lora":
        job, warm_up = [*OVERRIDES[name], f"trainer.steps={STEPS[name]}"], WARM_UP[name]
    seconds = defaultdict(list)
    for number in range(rounds):
        for backend in BACKENDS[:: -1 if number % 2 else 1]:
            overrides = [*job, f"backend={backend}"]
            run_dir = across(hosts, directory, *overrides) if hosts else train_here(directory, *overrides)
            seconds[backend].append(step_seconds(run_dir, warm_up))
    for backend, own in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds["rpc"], own, strict=True)]
        print(f"| {name} | {backend} | {statistics.median(own):.3f} | {spread(ratios, '.3f')} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["transformer", "lora"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lan", action="store_true")
    options = parser.parse_args()
    print("| work | backend | seconds a step | speed, over rpc |\n|---|---|--:|---|")
    with scratch() as name, raised("lan") if options.lan else contextlib.nullcontext() as hosts:
        for workload in options.workloads:
            compare(Path(name), workload, options.rounds, hosts)
