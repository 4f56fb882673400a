"""Generating with SmolLM2-135M, against transformers, llama.cpp and the memory's bandwidth. Downloads the model.

python benchmarks/generating.py [--rounds 3] [--llama-cpp FOLDER] [command] [one] [many] [shared] [busy] [busy_training]

Contenders alternate, and their answers are compared. FOLDER holds llama.cpp's programs.
"""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

import stagewise

from common import TRANSFORMER, scratch, spread, step_seconds, train_here
from support.chats import generated, write_jsonl
from support.runs import TRAIN, Command, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKING = ["action=generate", "model=huggingface", f"model.name={MODEL}"]
STORY, STORY_TOKENS = "Write a long story about a heron.", 200
THINGS = "heap stack queue graph tree hash compiler kernel socket thread cache router database pointer closure monad"
QUESTIONS, ANSWER_TOKENS = [f"Explain in detail what a {thing} is." for thing in THINGS.split()], 48
SYSTEM = " ".join(f"Rule {number}: answer in plain and complete sentences." for number in range(10, 33))
PLAIN_SCRIPT = f"""
import json, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
chat = [{{"role": "user", "content": {STORY!r}}}]
given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
answer = model.generate(**given, max_new_tokens={STORY_TOKENS}, do_sample=False)[0, given["input_ids"].shape[1] :]
assert len(answer) == {STORY_TOKENS}
print(json.dumps(tokenizer.decode(answer, skip_special_tokens=True)), flush=True)
"""


def ours(home, prompts, tokens, *overrides):
    """Return the tokens a second that a run reports, which leave its start out, and the answers."""
    file = write_jsonl(home / "prompts.jsonl", ({"prompt": prompt} for prompt in prompts))
    config = stagewise.compose([*ASKING, f"data.path={file}", f"generate.max_new_tokens={tokens}", *overrides])
    with contextlib.redirect_stdout(shown := io.StringIO()):
        run = stagewise.train(config, tempfile.mkdtemp(dir=home))
    rate = re.search(r"at ([\d,.]+) tokens/s", shown.getvalue())[1]
    return float(rate.replace(",", "")), [line["text"] for line in generated(run.run_dir)]


def theirs(prompts, tokens, system=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    opening = [{"role": "system", "content": system}] if system else []
    chats = [[*opening, {"role": "user", "content": prompt}] for prompt in prompts]
    given = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model(given["input_ids"][:1, :4])
    began = time.perf_counter()
    output = model.generate(**given, max_new_tokens=tokens, do_sample=False)[:, given["input_ids"].shape[1] :]
    rate = int((output != tokenizer.pad_token_id).sum()) / (time.perf_counter() - began)
    return rate, tokenizer.batch_decode(output, skip_special_tokens=True)


def agreeing(results):
    """Return each contender's rate, once their answers are found to be equal."""
    assert len({tuple(answers) for _, answers in results.values()}) == 1, results
    return {name: rate for name, (rate, _) in results.items()}


def seconds_until(home, words, has_happened):
    began, running = time.monotonic(), Command(words, home)
    wait_until(lambda: has_happened(running) or running.process.poll() is not None, 600)
    return time.monotonic() - began, running.finish()


def command(home, _):
    """Seconds from the command to 200 tokens"""
    plain, script = seconds_until(home, [sys.executable, "-c", PLAIN_SCRIPT], lambda running: running.out)
    run_dir = Path(tempfile.mkdtemp(dir=home))
    asking = [f'generate.prompt="{STORY}"', f"generate.max_new_tokens={STORY_TOKENS}", f"hydra.run.dir={run_dir}"]
    answers = run_dir / "generations.jsonl"
    seconds, _ = seconds_until(home, [*TRAIN, *ASKING, *asking], lambda _: answers.exists() and answers.stat().st_size)
    assert generated(run_dir)[0]["text"] == json.loads(script.out)
    return {"a plain transformers script": plain, "stagewise": seconds}


def one(home, options):
    """Tokens a second, of one answer"""
    results = {"transformers": theirs([STORY], STORY_TOKENS), "stagewise": ours(home, [STORY], STORY_TOKENS)}
    rates = agreeing(results)
    if options.llama_cpp:
        rates["llama.cpp, bf16"], text = llama_cpp(home, options.llama_cpp)
        expected = results["transformers"][1][0]
        same = len(os.path.commonprefix([text, expected]))  # noqa: RUF071
        print(f"llama.cpp, which rounds activations, agrees for {same} of {len(expected)} characters.")
    weights = Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    return rates | {"the limit: reading the weights": bandwidth() / weights}


def bandwidth():
    """Return the most bytes a second that all cores read."""
    block, seconds = torch.ones(2**28), []
    for _ in range(8):
        began = time.perf_counter()
        block.sum()
        seconds.append(time.perf_counter() - began)
    return block.nbytes / min(seconds)


def llama_cpp(home, programs):
    if not (file := home / "model.gguf").exists():
        write_gguf(file)
    chat = [{"role": "user", "content": STORY}]
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    words = [programs / "llama-completion", "-m", file, "-p", prompt, "-n", STORY_TOKENS, "--temp", 0, "-no-cnv"]
    words += ["--no-display-prompt", "--perf", "-t", torch.get_num_threads(), "-c", 512]
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    milliseconds = sum(map(float, re.findall(r" eval time = +([\d.]+) ms", done.stderr)))  # of prefill and of decoding
    return 1000 * STORY_TOKENS / milliseconds, done.stdout


def write_gguf(file):
    """Write the same weights for llama.cpp, whose own converter is not packaged with it."""
    import gguf

    folder = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    model, writer = transformers.AutoModelForCausalLM.from_pretrained(folder), gguf.GGUFWriter(file, "llama")
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(folder)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    special = set(tokenizer.get_added_vocab().values())
    writer.add_token_types([kinds[token in special] for token in range(config.vocab_size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values, renamed = weight.detach(), names.get_name(name, [".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring pairs, not halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if values.dim() == 1:
            writer.add_tensor(renamed, values.float().numpy())
        else:
            raw = values.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(renamed, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def many(home, _):
    """Tokens a second, of 16 answers"""
    return agreeing(
        {"transformers": theirs(QUESTIONS, ANSWER_TOKENS), "stagewise": ours(home, QUESTIONS, ANSWER_TOKENS)}
    )


def shared(home, _):
    """Tokens a second, of 16 answers after one system prompt"""
    results = {"transformers": theirs(QUESTIONS, ANSWER_TOKENS, SYSTEM)}
    return agreeing(results | {"stagewise": ours(home, QUESTIONS, ANSWER_TOKENS, f'generate.system="{SYSTEM}"')})


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def thread_settings():
    counts = sorted({1, max(1, torch.get_num_threads() - 1), torch.get_num_threads()})
    return {f"trainer.threads={count}": [f"trainer.threads={count}"] for count in counts} | {"no key": []}


def busy(home, _):
    """Tokens a second, of 16 answers beside a busy process"""
    with busy_process():
        return agreeing({name: ours(home, QUESTIONS, ANSWER_TOKENS, *keys) for name, keys in thread_settings().items()})


def busy_training(home, _):
    """Steps a minute, of a small transformer on one worker beside a busy process"""
    job = [*TRANSFORMER, "partition=single", "trainer.steps=6"]
    with busy_process():
        settings = {"trainer.threads=1": ["trainer.threads=1"], "no key": []}
        return {name: 60 / step_seconds(train_here(home, *job, *keys)) for name, keys in settings.items()}


PARTS = {part.__name__: part for part in (command, one, many, shared, busy, busy_training)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with scratch() as directory:
        ours(Path(directory), [STORY], 1)  # so that no round is the model's first use
        for part in map(PARTS.__getitem__, options.parts):
            figures = defaultdict(list)
            for _ in range(options.rounds):
                for name, figure in part(Path(directory), options).items():
                    figures[name].append(figure)
            print(f"\n| | {part.__doc__} | Over the first |\n|---|--:|---|")
            for name, own in figures.items():
                ratios = [this / first for first, this in zip(next(iter(figures.values())), own, strict=True)]
                print(f"| {name} | {spread(own, '.1f')} | {spread(ratios)} |", flush=True)
