"""stagewise on GPUs beside one process on one GPU, in alternating rounds.

python benchmarks/gpu.py
"""

import itertools
import sys
import time
from collections import defaultdict

import torch

import stagewise

import peers
from common import scratch, spread, step_seconds, train_here
from support.needs import GPUS
from workloads import LOSS

BATCH, LENGTH, MICROBATCHES, STEPS, WARM_UP, ROUNDS = 32, 512, 4, 24, 8, 3
MODEL = ["model.depth=12", "model.width=1024", "model.heads=16", f"data.length={LENGTH}", "data.val=null"]
MODEL += [f"data.batch_size={BATCH}", f"trainer.microbatches={MICROBATCHES}", f"trainer.steps={STEPS}"]
OURS = {
    "one stage": ["partition=single"],
    "two stages on one GPU": ["partition.devices=cuda:0"],
    "two stages on one GPU, device maps": ["partition.devices=cuda:0", "backend.device_maps=true"],
    **({"two GPUs, rpc": [], "two GPUs, nccl": ["backend=nccl"]} if GPUS > 1 else {}),
}
ALONE = "one process"


def one_process(_rank, _store, precision):
    model = stagewise.build_model(stagewise.compose(MODEL)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(256, (BATCH, LENGTH), device="cuda")
    for step in range(STEPS):
        if step == WARM_UP:
            torch.cuda.synchronize()
            began = time.perf_counter()
        for piece in tokens.chunk(MICROBATCHES):
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = LOSS(model(piece), piece) / MICROBATCHES
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / (STEPS - WARM_UP)


def main():
    rates = defaultdict(list)
    for _, precision in itertools.product(range(ROUNDS), ("fp32", "bf16")):
        rates[precision, ALONE].append(BATCH / peers.run(one_process, 1, precision))
        for label, overrides in OURS.items():
            with scratch() as directory:
                run_dir = train_here(directory, *MODEL, f"trainer.precision={precision}", *overrides)
                rates[precision, label].append(BATCH / step_seconds(run_dir, WARM_UP))
    print(f"| precision | contender | samples/s | over {ALONE} |\n|---|---|---|---|")
    for (precision, label), own in sorted(rates.items()):
        ratios = [ours / theirs for ours, theirs in zip(own, rates[precision, ALONE], strict=True)]
        print(f"| {precision} | {label} | {spread(own, ',.1f')} | {spread(ratios)} |")


if __name__ == "__main__":
    sys.exit(main() if GPUS else print("Skipped: this benchmark needs a CUDA device."))
