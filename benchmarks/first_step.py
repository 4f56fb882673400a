"""The time from the command to a pretrained model's first token and first step, against plain scripts. Downloads it.

python benchmarks/first_step.py --rounds 3
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

from common import scratch, spread
from support.runs import TRAIN, Command, losses, read_json, steps_done, wait_until

BATCH, LENGTH = 4, 64
OPENING = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
"""
PLAIN_STEP = f"""{OPENING}
tokens = torch.tensor(tokenizer(open("book.txt").read(), add_special_tokens=False)["input_ids"])
inputs, targets = (tokens[first : first + {BATCH * LENGTH}] for first in (0, 1))
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
logits = model.train()(inputs.view({BATCH}, {LENGTH}), use_cache=False).logits
loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets)
loss.backward()
optimizer.step()
print(json.dumps(loss.item()), flush=True)
"""
PLAIN_TOKEN = f"""{OPENING}
chat = [{{"role": "user", "content": sys.argv[2]}}]
given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
answer = model.generate(**given, max_new_tokens=1, do_sample=False)[0, -1:]
print(json.dumps(tokenizer.decode(answer)), flush=True)
"""


def seconds_until(home, words, has_happened):
    """Return them, and the command. It is then ended, since saving the model would take longer than all else."""
    began, command = time.monotonic(), Command(words, home)
    wait_until(lambda: has_happened(command) or command.process.poll() is not None, 600)
    seconds = time.monotonic() - began
    assert has_happened(command), command
    command.process.kill()
    command.process.wait()
    wait_until(lambda: not command.family(), 60, "the workers to end")
    return seconds, command


def plainly(home, script, *arguments):
    seconds, command = seconds_until(
        home, [sys.executable, "-c", script, *arguments], lambda command: "\n" in command.out
    )
    return seconds, json.loads(command.out)


def first_token(home, name, number):
    prompt = f"Name {number + 2} kinds of{' very' * number} old tree."  # another length in each round
    asking = ["action=generate", f'generate.prompt="{prompt}"', "generate.max_new_tokens=1", "hydra.run.dir=run"]
    answers = home / "run" / "generations.jsonl"
    words = [*TRAIN, "model=huggingface", f"model.name={name}", *asking]
    ours, _ = seconds_until(home, words, lambda _: answers.exists() and answers.stat().st_size)
    plain, token = plainly(home, PLAIN_TOKEN, name, prompt)
    assert read_json(home / "run", answers.name)["text"] == token
    return ours, plain


def first_step(home, name, number):
    (home / "book.txt").write_text("It was a dark and stormy night, and the pipeline was full. " * 200)
    data = ["data=text", "data.path=book.txt", f"data.batch_size={BATCH}", f"data.length={LENGTH}"]
    words = [*TRAIN, "model=huggingface", f"model.name={name}", *data, "data.shuffle=false", "trainer.steps=1"]
    ours, _ = seconds_until(home, [*words, "hydra.run.dir=run"], lambda _: steps_done(home / "run"))
    plain, loss = plainly(home, PLAIN_STEP, name)
    assert math.isclose(losses(home / "run")[0], loss, abs_tol=1e-4), (losses(home / "run"), loss)
    return ours, plain


WORK = {"token": first_token, "step": first_step}


def one_round(work, name, number):
    with scratch() as directory:
        ours, plain = WORK[work](Path(directory), name, number)
    print(f"first {work}, round {number}: stagewise {ours:.1f} s, plain {plain:.1f} s", flush=True)
    return ours, plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=WORK)
    options = parser.parse_args()
    for work in [options.only] if options.only else WORK:
        with scratch() as cache:
            os.environ["STAGEWISE_CACHE"] = cache
            first, *later = (one_round(work, options.model, number) for number in range(1 + options.rounds))
        ours, plain = zip(*later, strict=True)
        ratios = [own / other for own, other in later]
        print(
            f"first {work}: stagewise {spread(ours, '.1f')} s, plain {spread(plain, '.1f')} s, ratio {spread(ratios)}; "
            f"on the model's first use, stagewise {first[0]:.1f} s"
        )
