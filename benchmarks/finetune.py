"""LoRA on SmolLM2-135M beside TRL, in alternating rounds on two cores.

python benchmarks/finetune.py [--rounds 3] [--steps 3] [--tune] [fp32] [shared] [bf16] [link]

`shared` puts one system prompt of 300 tokens before the chats. `link` needs root, vde-switch and vde-wirefilter.
`--tune` tries TRL's settings first. The contenders' losses must be equal.
"""

import argparse
import functools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trl_peer import Timed, compare, fastest, of_run, train_with_trl

import stagewise
from stagewise.kernels.choice import choose_kernels

import peers
from common import cloud, scratch, train, train_here
from support.chats import lora_overrides, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, STEPS, WARM_UP = 16, 3, 1
WORDS = "the a red fish sings near our old heap of keys while green birds build small houses from paper"
TRL_SETTINGS = {
    "padding_free, 4 at a time": {"padding_free": True, "per_device_train_batch_size": 4},
    "padded, 2 at a time": {"per_device_train_batch_size": 2},
    "1 at a time": {"per_device_train_batch_size": 1},
}
TRL_BEST = {"fp32": "padded, 2 at a time", "bf16": "padding_free, 4 at a time", "shared": "1 at a time"}


def turn(role, words, chance):
    return {"role": role, "content": " ".join(chance.choices(WORDS.split(), k=words))}


def chats(shared=False, steps=STEPS, every=1):
    """The same chats for each step, so that all are alike. The first step warms up: a process gets its memory in it.

    These have 55 to 200 tokens, about 100 on average, after the shared prompt. Without one, they begin differently.
    """
    chance = random.Random(0)
    system = turn("system", 295, chance)

    def chat(question, answer):
        opening = [system, turn("user", question + 21, chance)] if shared else []
        opening = opening or [turn("system", question // 2 + 8, chance), turn("user", question // 2 + 8, chance)]
        return {"messages": [*opening, turn("assistant", answer, chance)]}

    answers = [12 + round(125 * (number / (CHATS - 1)) ** 2.5) for number in range(CHATS)]
    timed = [chat(chance.randint(8, 30), answer) for answer in answers][every // 2 :: every]
    return timed * (WARM_UP + steps)


def trl_steps(_rank, _store, directory, overrides, rows, settings):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def tokenized(messages):
        """The answer is trained on up to its end token, and the template's line break after that is not."""
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        tokens = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
        return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}

    rows = [tokenized(row["messages"]) for row in rows]
    pieces = stagewise.compose(overrides).data.batch_size // settings["per_device_train_batch_size"]
    settings = settings | {"gradient_accumulation_steps": pieces, "max_length": None}
    return train_with_trl("SFT", directory, overrides, rows, settings)


def job(directory, rows, *overrides, size=CHATS):
    file = write_jsonl(directory / "chats.jsonl", rows)
    usual = [own for own in lora_overrides(MODEL, file) if not own.startswith("trainer.")]
    steps = [f"data.batch_size={size}", f"trainer.steps={len(rows) // size}", "trainer.checkpoint_every=1000"]
    return [*usual, *steps, *overrides]


def precision_of(part):
    return "trainer.precision=bf16" if part == "bf16" else "trainer.precision=fp32"


def training_round(directory, part, settings, steps):
    overrides = job(directory, rows := chats(part == "shared", steps), precision_of(part))
    found = {f"TRL ({settings})": peers.run(trl_steps, 1, directory, overrides, rows, TRL_SETTINGS[settings])}
    found["stagewise, 2 workers"] = of_run(train_here(directory, *overrides))
    if part == "shared":
        apart = train_here(directory, *overrides, "trainer.share_prefixes=false")
        return found | {"the same, sharing nothing": of_run(apart)}
    alone = [*overrides, "partition=single", "trainer.threads=1"]
    with ThreadPoolExecutor() as pool:
        both = [of_run(own).seconds for own in pool.map(lambda _: train(directory, *alone), range(2))]
    return found | {"the limit: two unconnected one-thread runs": Timed(1 / sum(1 / own for own in both))}


def trl_trial(directory, part, settings):
    """One step on a quarter of the chats."""
    overrides = job(directory, rows := chats(part == "shared", 1, 4), precision_of(part), size=CHATS // 4)
    return peers.run(trl_steps, 1, directory, overrides, rows, settings)


def link_round(directory):
    local = of_run(train_here(directory, *job(directory, chats())))
    with cloud(directory, DELAY_MS="20", RATE="100mbit") as (prefix, overrides):
        remote = of_run(train(directory, *job(directory, chats(), *overrides), prefix=prefix))
    return {"stagewise, local": local, "stagewise, across 20 ms and 100 Mbit/s": remote}


def run(directory, part, options):
    if part == "bf16" and choose_kernels("auto", part).upcasts:
        print("\nbf16 is left out, as this CPU has no instructions for it.")
        return
    if part == "link":
        one_round = functools.partial(link_round, directory)
    else:
        best = fastest(TRL_SETTINGS, functools.partial(trl_trial, directory, part)) if options.tune else TRL_BEST[part]
        one_round = functools.partial(training_round, directory, part, best, options.steps)
    compare(part, one_round, options.rounds, tolerance=0.05 if part == "bf16" else 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["fp32", "shared", "bf16", "link"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    print(choose_kernels("auto", "fp32"))
    with scratch() as name:
        for part in options.parts:
            run(Path(name), part, options)
