"""LoRA with frozen weights that are streamed from disk, under a real limit on memory.

python benchmarks/offload.py 1.7B [--rounds 2]   SmolLM2-1.7B on two workers of 1 GB, beside resident runs
python benchmarks/offload.py 70B [--layers 16]   Llama-3-70B's widths in NF4, on two workers of 3 GiB

A streamed run is in a cgroup with the two workers' limits together, as under Slurm, which needs root. Streamed weights
are read past the page cache, and the model's files are dropped from it before each run.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import time
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import save_file

from stagewise.common.extras import library
from stagewise.data.lab_chats import conversations
from stagewise.huggingface.folder import companions, find_folder

from common import scratch, spread
from support.chats import write_jsonl
from support.runs import TRAIN, Command, losses, metrics, read_json

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
JOB = ["model=huggingface", "adapter=lora", "data=chat", "data.path=train.jsonl", "data.val_fraction=0"]
WIDTHS = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
GIB = 2**30


@contextlib.contextmanager
def limited_to(size):
    """Gives the words that start a command in a new cgroup with this much memory."""
    if not (found := re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())):  # cgroup v2
        yield ["systemd-run", "--quiet", "--scope", "-p", f"MemoryMax={size}"]
        return
    (folder := Path("/sys/fs/cgroup/memory", found[1], f"stagewise-{os.getpid()}")).mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
    finally:
        folder.rmdir()


def run(directory, name, overrides, limit=None):
    """Returns the run directory, the output, and the highest resident size of any of the run's processes."""
    with contextlib.ExitStack() as groups:
        words = [*TRAIN, *JOB, *overrides, f"hydra.run.dir={name}"]
        words = [*groups.enter_context(limited_to(limit)), *words] if limit else words
        command, peak = Command(words, directory), 0
        while command.process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                launcher = psutil.Process(command.process.pid)
                for process in (launcher, *launcher.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = max(peak, 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]))
            time.sleep(0.2)
        command.finish()
        while command.family():
            time.sleep(0.1)
    return directory / name, command.out, peak


def seconds(run_dir):
    return [record["seconds"] for record in metrics(run_dir) if "seconds" in record]


def forget(folder):
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def smol(directory, rounds, steps, contenders):
    model, job = find_folder(SMOL), [f"model.name={SMOL}", "data.batch_size=8", f"trainer.steps={steps}"]
    settings = {"streamed": ["partition.memory_gb=1"], "recomputing": ["schedule.recompute=true"], "resident": []}
    times = {name: [] for name in contenders}
    for number in range(rounds):
        found = {}
        for name in contenders:
            forget(model)
            limit = 2 * GIB if name == "streamed" else None
            run_dir, shown, peak = run(directory, f"{name}-{number}", [*job, *settings[name]], limit)
            found[name] = losses(run_dir)
            times[name].append(sum(seconds(run_dir)) / steps)
            workers = read_json(run_dir, "summary.json")["workers"]
            read, spilled = (sum(own[key] for own in workers) / steps for key in ("bytes_streamed", "bytes_spilled"))
            print(f"{name}: {seconds(run_dir)} s, losses {found[name]}", flush=True)
            print(
                f"  no process above {peak / GIB:.2f} GiB; {read / 1e9:.1f} GB read a step, {spilled / 1e9:.1f} spilled"
            )
            print(*re.findall(r"  worker \d keeps.*\n", shown), sep="", end="")
        torch.testing.assert_close(list(found.values()), [found["streamed"]] * len(found), atol=1e-4, rtol=0)
    for name in contenders[1:]:
        ratios = [other / streamed for other, streamed in zip(times[name], times["streamed"], strict=True)]
        print(f"Speed of streaming, over {name}: {spread(ratios)}")


def write_70b(folder, layers, with_weights=True):
    """Random weights, a file for each: the linear layers in NF4 as bitsandbytes saves them, and the rest in bf16."""
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    config = transformers.LlamaConfig(**WIDTHS, vocab_size=128256, num_hidden_layers=layers, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    config.quantization_config = quantized
    config.save_pretrained(folder)
    for file in companions(find_folder(SMOL, with_weights=False)):
        shutil.copy(file, folder)
    noise, files = (0.01 * torch.randn(1 << 22)).bfloat16(), {}
    codes, state = library("bitsandbytes.functional").quantize_4bit(noise, blocksize=64, quant_type="nf4")
    absmax = state.absmax
    for number, (name, shape) in enumerate(shapes.items() if with_weights else ()):
        copies = -(-shape.numel() // len(noise))
        if "_proj" in name:
            state.absmax, state.shape = absmax.repeat(copies).roll(number), shape
            tensors = {f"{name}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
            tensors[name] = codes.repeat(copies, 1).roll(number, 0)
        else:
            values = noise.repeat(copies)[: shape.numel()].view(shape)
            tensors = {name: values if len(shape) > 1 else torch.ones_like(values)}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    if with_weights:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def large(directory, layers):
    job = [f"partition.memory_gb={3 * GIB / 1e9}", "data.batch_size=2", "trainer.steps=1"]
    for count in (80, layers):
        model = directory / f"model-{count}"
        model = model if model.exists() else write_70b(model, count, with_weights=count == layers)
        shown = run(directory, f"plan-{count}", [*job, f"model.name={model}", "action=plan"])[1]
        print(f"{count} layers:", *re.findall(r"Predicted: .*|Memory by worker.*|  worker \d keeps.*", shown), sep="\n")
    forget(model)
    began = time.monotonic()
    run_dir, _, peak = run(directory, "run", [*job, f"model.name={model}", "timeouts.step=3600"], 6 * GIB)
    print(f"Measured: {metrics(run_dir)[0]}; {time.monotonic() - began:.0f} s with converting")
    print(f"  no process above {peak / GIB:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["1.7B", "70B"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--against", nargs="*", default=["resident"], choices=["resident", "recomputing"])
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    with scratch() as name:
        os.environ["STAGEWISE_CACHE"] = f"{name}/cache"
        write_jsonl(Path(name, "train.jsonl"), conversations("train")[:16])
        if options.model == "70B":
            large(Path(name), options.layers)
        else:
            smol(Path(name), options.rounds, options.steps, ["streamed", *options.against])
