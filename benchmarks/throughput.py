"""stagewise beside its peers, in alternating rounds. Ratios are taken within a round.

python benchmarks/throughput.py [--rounds 4] [--quick] [transformer] [mlp]
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import peers
from common import scratch, spread, step_seconds, train_here
from workloads import BATCH, MICROBATCHES, OVERRIDES, STEPS, WARM_UP

OURS = {
    "stagewise, rpc": [],
    "stagewise, gloo": ["backend=gloo"],
    "stagewise, rpc, 1f1b": ["schedule=1f1b"],
    "stagewise, single, one thread": ["partition=single"],
}
ONE_CORE = "one process, one core"


def one_round(directory, name, quick):
    """Samples a second, by contender."""
    seconds = {}
    for label, overrides in list(OURS.items())[: 2 if quick else None]:
        run_dir = train_here(
            directory, *OVERRIDES[name], f"trainer.steps={STEPS[name]}", "trainer.threads=1", *overrides
        )
        seconds[label] = step_seconds(run_dir, WARM_UP[name])
    for schedule in ["1F1B"] if quick else peers.SCHEDULES:
        seconds[f"pipelining, {schedule}"] = peers.run(peers.torch_pipelining, 2, name, schedule, False)
    seconds[ONE_CORE] = peers.run(peers.one_process, 1, name, 1, MICROBATCHES)
    # Two unconnected copies of that: the most that any way of sharing its work could reach on this machine.
    seconds["two of those at once, added up"] = peers.run(peers.one_process, 2, name, 1, MICROBATCHES) / 2
    if not quick:
        best = min(peers.SCHEDULES, key=lambda schedule: seconds[f"pipelining, {schedule}"])
        seconds["its best, with our allocator tuning"] = peers.run(peers.torch_pipelining, 2, name, best, True)
        seconds["RPC with distributed autograd"] = peers.run(peers.rpc_autograd, 2, name)
        seconds["one process, both cores, whole batch"] = peers.run(peers.one_process, 1, name, 2, 1)
    return {label: BATCH[name] / own for label, own in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BATCH))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--quick", action="store_true", help="only the main contenders")
    options = parser.parse_args()
    for name in options.workloads:
        rates = defaultdict(list)
        with scratch() as directory:
            for _ in range(options.rounds):
                for label, rate in one_round(Path(directory), name, options.quick).items():
                    rates[label].append(rate)
        theirs = [label for label in rates if label.startswith("pipelining")]
        best = max(theirs, key=lambda label: statistics.median(rates[label]))
        print(f"\n| {name} | samples/s | over {best} | over one core |\n|---|---|---|---|")
        for label, own in rates.items():
            ratios = ([a / b for a, b in zip(own, rates[other], strict=True)] for other in (best, ONE_CORE))
            print(f"| {label} | {statistics.median(own):,.1f} | {' | '.join(map(spread, ratios))} |", flush=True)


if __name__ == "__main__":
    main()
