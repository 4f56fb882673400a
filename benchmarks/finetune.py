"""LoRA on SmolLM2-135M and generation, beside TRL and transformers, in alternating rounds on two cores.

python benchmarks/finetune.py [--rounds 3] [--tune] [fp32] [bf16] [link] [generate]

It needs the extra `benchmarks`. `link` needs root, vde-switch and vde-wirefilter. `--tune` tries TRL's settings first.
"""

import argparse
import contextlib
import functools
import io
import itertools
import random
import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stagewise
from stagewise.kernels.choice import choose_kernels

import peers
from common import cloud, scratch, spread, step_seconds, train, train_here
from support.chats import generated, lora_overrides, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, STEPS, WARM_UP, NEW_TOKENS = 16, 4, 1, 48
WORDS = "the a red fish sings near our old heap of keys while green birds build small houses from paper"
TRL_SETTINGS = {
    "padding_free, 4 x 4": {"padding_free": True, "per_device_train_batch_size": 4},
    "padding_free, 2 x 8": {"padding_free": True, "per_device_train_batch_size": 2},
    "1 x 16": {"per_device_train_batch_size": 1},
}


def chats():
    """Of 55 to 200 tokens, and about 100 on average. Every step has these same ones, so all steps are alike."""
    chance = random.Random(0)

    def turn(role, words):
        return [{"role": role, "content": " ".join(chance.choices(WORDS.split(), k=words))}]

    answers = [12 + round(125 * (number / (CHATS - 1)) ** 2.5) for number in range(CHATS)]
    return [{"prompt": turn("user", chance.randint(8, 30)), "completion": turn("assistant", own)} for own in answers]


def prompts():
    topics = ("a heap", "rain", "the moon", "a sorting algorithm that is stable")
    ways = (
        "Explain {}.",
        "Write a long story about {}.",
        "Describe {} to a child, in detail.",
        "Write an essay on {}.",
    )
    return [way.format(topic) for way, topic in itertools.product(ways, topics)]


def trl_step(_rank, _store, directory, settings, precision):
    import datasets
    import peft
    import transformers
    import trl

    torch.set_num_threads(2)
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    config = trl.SFTConfig(
        directory,
        gradient_accumulation_steps=CHATS // settings["per_device_train_batch_size"],
        model_init_kwargs={"dtype": torch.bfloat16 if precision == "bf16" else torch.float32},
        **{"use_cpu": True, "bf16": precision == "bf16", "gradient_checkpointing": False, "max_grad_norm": 0},
        **{
            "max_steps": STEPS,
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "max_length": None,
        },
        **settings,
    )
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        data = datasets.Dataset.from_list(chats())
        trl.SFTTrainer(MODEL, config, train_dataset=data, peft_config=adapter, callbacks=[Clock()]).train()
    return (ends[-1] - ends[WARM_UP - 1]) / (STEPS - WARM_UP)


def transformers_generate(_rank, _store):
    """Seconds, and the answers."""
    import transformers

    torch.set_num_threads(2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    asked = [[{"role": "user", "content": prompt}] for prompt in prompts()]
    given = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**given, max_new_tokens=2, do_sample=False)
    began = time.perf_counter()
    output = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)[:, given["input_ids"].shape[1] :]
    return time.perf_counter() - began, tokenizer.batch_decode(output, skip_special_tokens=True)


def job(directory, *overrides):
    usual = [own for own in lora_overrides(MODEL, directory / "chats.jsonl") if not own.startswith("trainer.")]
    return [*usual, f"data.batch_size={CHATS}", f"trainer.steps={STEPS}", "trainer.checkpoint_every=1000", *overrides]


def training_round(directory, precision, settings):
    """Seconds a step, by contender. The first is the one to beat."""
    overrides = job(directory, f"trainer.precision={precision}")
    seconds = {f"TRL ({settings})": peers.run(trl_step, 1, str(directory), TRL_SETTINGS[settings], precision)}
    seconds["stagewise, 2 workers"] = step_seconds(train_here(directory, *overrides), WARM_UP)
    alone = [*overrides, "partition=single", "trainer.threads=1", f"trainer.steps={WARM_UP + 2}"]
    with ThreadPoolExecutor() as pool:
        both = [step_seconds(own, WARM_UP) for own in pool.map(lambda _: train(directory, *alone), range(2))]
    return seconds | {"the limit: two unconnected one-thread runs": 1 / sum(1 / own for own in both)}


def link_round(directory):
    local = step_seconds(train_here(directory, *job(directory)), WARM_UP)
    with cloud(directory, DELAY_MS="20", RATE="100mbit") as (prefix, overrides):
        remote = step_seconds(train(directory, *job(directory, *overrides), prefix=prefix), WARM_UP)
    return {"stagewise, local": local, "stagewise, across 20 ms and 100 Mbit/s": remote}


def generating_round(directory):
    theirs, answers = peers.run(transformers_generate, 1)
    file = write_jsonl(directory / "prompts.jsonl", ({"prompt": own} for own in prompts()))
    overrides = ["action=generate", "model=huggingface", f"model.name={MODEL}", f"data.path={file}"]
    with contextlib.redirect_stdout(shown := io.StringIO()):
        run = stagewise.train(
            stagewise.compose([*overrides, f"generate.max_new_tokens={NEW_TOKENS}"]), directory / "run"
        )
    assert [line["text"] for line in generated(run.run_dir)] == answers
    tokens, rate = re.search(r"Wrote ([\d,]+) tokens.* at ([\d,.]+) tokens/s", shown.getvalue()).groups()
    return {"transformers": theirs, "stagewise, 2 workers": int(tokens.replace(",", "")) / float(rate.replace(",", ""))}


def best_of_trl(directory, precision):
    seconds = {name: peers.run(trl_step, 1, str(directory), own, precision) for name, own in TRL_SETTINGS.items()}
    print("TRL, seconds a step:", {name: round(own, 2) for name, own in seconds.items()}, flush=True)
    return min(seconds, key=seconds.get)


def compare(directory, part, options):
    if part == "bf16" and choose_kernels("auto", part).upcasts:
        print("\nbf16 is left out, as this CPU has no instructions for it.")
        return
    one_round = {"link": link_round, "generate": generating_round}.get(part)
    if not one_round:
        settings = best_of_trl(directory, part) if options.tune else next(iter(TRL_SETTINGS))
        one_round = functools.partial(training_round, precision=part, settings=settings)
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        for label, own in one_round(directory).items():
            seconds[label].append(own)
    print(f"\n| {part} | seconds | speed, over the first |\n|---|--:|---|")
    for label, own in seconds.items():
        ratios = [first / this for first, this in zip(next(iter(seconds.values())), own, strict=True)]
        print(f"| {label} | {statistics.median(own):.2f} | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["fp32", "bf16", "link", "generate"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    print(choose_kernels("auto", "fp32"))
    with scratch() as name:
        write_jsonl(Path(name, "chats.jsonl"), chats())
        for part in options.parts:
            compare(Path(name), part, options)
