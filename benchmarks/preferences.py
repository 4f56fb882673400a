"""DPO and GRPO with LoRA on SmolLM2-135M beside TRL, in alternating rounds on two cores.

python benchmarks/preferences.py [--rounds 3] [--steps 2] [--tune] [dpo] [grpo] [memory]

`--tune` tries TRL's settings first. DPO's losses must be equal. GRPO's contenders draw other answers, so all are
made equally long, and the reward leaves no group equal: both then do the same work. `memory` takes one step of
each, and of supervised training, on SmolLM2-1.7B with 4 workers.
"""

import argparse
import functools
import random
from pathlib import Path

from trl_peer import compare, fastest, of_run, train_with_trl

import peers
from common import highest_mark, scratch, train_here
from finetune import job, turn
from support.runs import TRAIN, Command

PAIRS, PROMPTS, GENERATIONS, NEW_TOKENS = 8, 2, 8, 48
AT_A_TIME = {"dpo": (1, 2, 4), "grpo": (2, 4, 8)}  # pairs or answers in one of TRL's passes
TRL_BEST = {"dpo": 1, "grpo": 4}


def prompt(words, chance):
    return [turn("system", words // 2, chance), turn("user", words // 2, chance)]


def pairs(steps, size):
    """Short ones for a step that warms up. The others have prompts of 60 to 140 tokens, and answers of 20 to 80."""
    chance = random.Random(0)

    def pair(question, *answers):
        chosen, rejected = ([turn("assistant", words, chance)] for words in answers)
        return {"prompt": prompt(question, chance), "chosen": chosen, "rejected": rejected}

    lengths = [(chance.randint(47, 127), chance.randint(18, 78), chance.randint(18, 78)) for _ in range(size)]
    return [pair(*own) for own in [(2, 2, 3)] * size + lengths * steps]  # no pair repeats, so none is cached


def tasks(steps, size):
    """Prompts of 100 tokens, which begin differently, after short ones for a step that warms up."""
    chance = random.Random(0)
    return [{"prompt": prompt(2 if number < size else 86, chance)} for number in range(size * (1 + steps))]


def by_place(completion_ids, **_):
    return [float(number % GENERATIONS) for number in range(len(completion_ids))]


def setting(directory, part, steps, is_trial=False):
    """The overrides, the rows, and the pairs or answers of a step."""
    size = (PAIRS if part == "dpo" else PROMPTS) // (2 if is_trial else 1)
    if part == "dpo":
        return job(directory, rows := pairs(steps, size), "objective=dpo", size=size), rows, size
    overrides = ["objective=grpo", "objective.rewards=[preferences.by_place]", f"generate.max_new_tokens={NEW_TOKENS}"]
    overrides.append(f"+generate.config.min_new_tokens={NEW_TOKENS}")
    return job(directory, rows := tasks(steps, size), *overrides, size=size), rows, size * GENERATIONS


def trl_steps(_rank, _store, directory, part, overrides, rows, size, at_a_time):
    settings = {"per_device_train_batch_size": at_a_time, "gradient_accumulation_steps": size // at_a_time}
    if part == "dpo":
        return train_with_trl("DPO", directory, overrides, rows, settings)
    settings |= {"num_generations": GENERATIONS, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    settings["generation_kwargs"] = {"min_new_tokens": NEW_TOKENS}
    return train_with_trl(
        "GRPO", directory, overrides, rows, settings, "completions/mean_length", reward_funcs=by_place
    )


def trial(directory, part, at_a_time):
    return peers.run(trl_steps, 1, directory, part, *setting(directory, part, 1, is_trial=True), at_a_time)


def one_round(directory, part, at_a_time, steps):
    overrides, *rest = setting(directory, part, steps)
    return {
        f"TRL ({at_a_time} at a time)": peers.run(trl_steps, 1, directory, part, overrides, *rest, at_a_time),
        "stagewise, 2 workers": of_run(train_here(directory, *overrides), "loss" if part == "dpo" else "answer_tokens"),
    }


def memory(directory):
    usual = ["model.name=HuggingFaceTB/SmolLM2-1.7B-Instruct", "partition=4way", "schedule.recompute=true"]
    usual += ["trainer.steps=1", "data.val=null", "trainer.eval_every=null", "data.batch_size=4"]
    for name, more in (("chat", []), ("dpo", []), ("grpo", ["data.batch_size=1"])):
        command = Command([*TRAIN, f"experiment={name}", *usual, *more, f"hydra.run.dir={name}"], directory)
        peak = highest_mark(command)
        command.finish()
        print(f"experiment={name}: no process above {peak / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dpo", "grpo"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    with scratch() as name:
        for part in options.parts:
            if part == "memory":
                memory(Path(name))
                continue
            choices, tried = {own: own for own in AT_A_TIME[part]}, functools.partial(trial, Path(name), part)
            best = fastest(choices, tried) if options.tune else TRL_BEST[part]
            compare(part, functools.partial(one_round, Path(name), part, best, options.steps), options.rounds)
