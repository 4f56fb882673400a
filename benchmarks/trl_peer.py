"""TRL's trainers on two cores, with the adapter, the optimizer and the order of rows that a stagewise job has."""

import contextlib
import io
import itertools
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import torch

import stagewise

from common import spread
from support.runs import metrics


class Timed(NamedTuple):
    seconds: float  # of a step, after the first
    results: list | None = None  # what must be equal for all contenders


def of_run(run_dir, result="loss"):
    steps = [record for record in metrics(run_dir) if "seconds" in record]
    return Timed(statistics.mean(record["seconds"] for record in steps[1:]), [record[result] for record in steps])


def train_with_trl(method, directory, overrides, rows, settings, result="loss", **arguments):
    """`method` is SFT, DPO or GRPO. Call this in a process of its own."""
    import datasets
    import peft
    import transformers
    import trl

    torch.set_num_threads(2)
    ours, ends = stagewise.compose(overrides), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    is_bf16 = ours.trainer.precision == "bf16"
    usual = {"use_cpu": True, "bf16": is_bf16, "gradient_checkpointing": False, "max_grad_norm": 0}
    usual |= {"learning_rate": ours.optimizer.lr, "weight_decay": 0.01, "lr_scheduler_type": "constant"}
    usual |= {"max_steps": ours.trainer.steps, "train_sampling_strategy": "sequential", "logging_steps": 1}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    usual["model_init_kwargs"] = {"dtype": torch.bfloat16 if is_bf16 else torch.float32}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer = getattr(trl, f"{method}Trainer")(
            model=ours.model.name,
            args=getattr(trl, f"{method}Config")(str(directory), **usual | settings),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[Clock()],
            **arguments,
        )
        initial = {name: own for name, own in stagewise.build_model(ours).state_dict().items() if "lora_" in name}
        assert not trainer.model.base_model.model.load_state_dict(initial, strict=False).unexpected_keys
        trainer.train()
    seconds = statistics.mean(end - start for start, end in itertools.pairwise(ends))
    return Timed(seconds, [record[result] for record in trainer.state.log_history if result in record])


def fastest(settings, trial):
    """Return the name of the settings under which `trial` takes the least time."""
    seconds = {name: trial(own).seconds for name, own in settings.items()}
    print("TRL, seconds a step in a short trial:", {name: round(own, 2) for name, own in seconds.items()}, flush=True)
    return min(seconds, key=seconds.get)


def compare(title, one_round, rounds, tolerance=1e-3):
    """Print a table. `one_round` gives a `Timed` for each contender, of whom the first is the one to beat."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        print(found := one_round(), flush=True)
        first, *others = [own.results for own in found.values() if own.results] or [None]
        for results in others:
            torch.testing.assert_close(results, first, atol=tolerance, rtol=0)
        for label, own in found.items():
            seconds[label].append(own.seconds)
    print(f"\n| {title} | seconds | speed, over the first |\n|---|--:|---|")
    for label, own in seconds.items():
        ratios = [first / this for first, this in zip(next(iter(seconds.values())), own, strict=True)]
        print(f"| {label} | {statistics.median(own):.2f} | {spread(ratios)} |", flush=True)
