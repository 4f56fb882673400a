"""Small runs of every kind of data for `from_run`, and another value for each key that they store."""

import json
import shutil

import numpy as np
from PIL import Image

import stagewise
from stagewise.config.keys import flat_keys

from support.chats import TEMPLATE, conversations, save_chat_model, write_jsonl
from support.data_files import write, write_idx

QUICK = ["partition=single", "trainer.threads=1", "trainer.microbatches=1"]
SMALL = ["model=mlp", "model.width=8", "model.depth=2"]
_ONE_BLOCK = {"num_hidden_layers": 1, "tie_word_embeddings": False}


def table(file, count=40, start=0, flipped=False, soils="ab"):
    """The species follows from the height. One number is missing, and the dates can be read in two ways."""
    rows = [
        f"r{n},{n % 2 * 3 + n / 100:.2f},{n % 5 if n != start + 3 else ''},{soils[n // 2 % len(soils)]},"
        f"{n % 11 + 1:02}/{n % 7 + 1:02}/2024,{('elm', 'oak')[(n + flipped) % 2]}\n"
        for n in range(start, start + count)
    ]
    return write(file, "id,height,age,soil,planted,species\n" + "".join(rows))


def table_overrides(file):
    reading = ["data.target=species", "data.ignore=[id]", "data.missing=mean", "data.unseen=zeros"]
    return [*SMALL, "data=csv", f"data.path={file}", *reading, "data.dates=day_first"]


def chats(file, first, last):
    return write_jsonl(file, ({"messages": chat} for chat in conversations(last)[first:]))


def _csv(folder):
    trained, held = table(folder / "a.csv"), table(folder / "held.csv", 12, 50, soils="abc")
    others = {
        "data.path": table(folder / "b.csv", 30, 100, flipped=True),
        "data.val_path": table(folder / "c.csv", 9, 200),
        "data.target": "soil",
        "data.task": "number",
        "data.ignore": "[id,age]",
        "data.numeric": "[soil]",
        "data.categorical": "[age]",
        "data.text": "[soil]",
        "data.missing": "refuse",
        "data.unseen": "refuse",
        "data.delimiter": "tab",
        "data.decimal": "comma",
        "data.dates": "month_first",
        "model.weights": folder / "run/checkpoints/step-00000001",
        "metrics.mine._target_": "support.changing.Smallest",
    }
    return [
        *table_overrides(trained),
        f"data.val_path={held}",
        "+metrics.mine._target_=support.changing.Largest",
        "trainer.checkpoint_every=1",
    ], others


def _chat(folder):
    name = save_chat_model(folder / "model", **_ONE_BLOCK, eos_token_id=0)
    others = {
        "data.path": chats(folder / "b.jsonl", 20, 30),
        "data.val_path": chats(folder / "c.jsonl", 30, 33),
        "data.length": 6,
        "data.train_on": "all",
        "data.weights": "[1]",
        "data.columns": "{system: rules}",
        "data.ignore_columns": "[messages]",
        "data.template": write(folder / "other.jinja", f"w1 {TEMPLATE}"),
        "data.template_kwargs": "{enable_thinking: false}",
        "model.name": save_chat_model(folder / "other", **_ONE_BLOCK, initializer_range=0.2),
        "model.task": "text_classification",
        "model.revision": "main",
        "model.new_tokens": "[extra]",
        "model.config": "{rms_norm_eps: 0.5}",
        "model.keywords": "{use_cache: false, position_ids: 3}",
        "model.freeze": "['*q_proj*']",
        "model.tie": "[[model.layers.0.input_layernorm.weight,model.layers.0.mlp.up_proj.weight]]",
        "model.frozen_dtype": "nf4",
        "model.weights": folder / "run/checkpoints/step-00000001",
        "adapter.kind": "none",
        "adapter.targets": "[q_proj]",
        "adapter.also_train": "[lm_head]",
        "adapter.weights": folder / "peft",
    }
    given = [
        "model=huggingface",
        f"model.name={name}",
        "adapter=lora",
        "adapter.rank=4",
        "data.batch_size=4",
        "optimizer.lr=0.02",
    ]
    return [*given, "data=chat", f"data.path={chats(folder / 'a.jsonl', 0, 10)}", "trainer.checkpoint_every=1"], others


def _text(folder):
    for name, word in (("a/1.txt", "one "), ("a/2.md", "two "), ("b/1.txt", "three "), ("c/1.txt", "four ")):
        write(folder / name, "".join(f"{word}{n} " for n in range(40)))
    others = {"data.path": folder / "b", "data.val_path": folder / "c", "data.pattern": "'*.md'", "data.length": 4}
    return [*SMALL, "data=text", f"data.path={folder}/a", "data.length=8"], others


def _npz(folder):
    for seed, name in enumerate("abc"):
        random = np.random.RandomState(seed)
        arrays = {key: random.rand(20, 4, 4).astype(np.float32) for key in "xu"}
        np.savez(folder / f"{name}.npz", **arrays, y=np.arange(20) % 2, v=1 - np.arange(20) % 2)
    others = {"data.path": folder / "b.npz", "data.val_path": folder / "c.npz", "data.input": "u", "data.target": "v"}
    return [*SMALL, "data=npz", f"data.path={folder}/a.npz"], others | {"data.task": "number", "data.images": "true"}


def _image_folder(folder):
    for number in range(30):
        (file := folder / "abc"[number % 3] / "xy"[number % 2] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (4, 4), (8 * number, 0, 0)).save(file)
    others = {"data.path": folder / "b", "data.val_path": folder / "c", "data.channels": 1}
    return [*SMALL, "data=image_folder", f"data.path={folder}/a", "data.size=4"], others


def _mnist(folder):
    write_idx(folder / "a", packed=False)
    for file in shutil.copytree(folder / "a", folder / "b").glob("*images*"):
        file.write_bytes(file.read_bytes()[:16] + file.read_bytes()[:15:-1])
    others = {"data.path": folder / "b", "data.classes": "[a,b,c,d,e,f,g,h,i,j]"}
    return [*SMALL, "data=mnist", f"data.path={folder}/a"], others


KINDS = {"csv": _csv, "chat": _chat, "text": _text, "npz": _npz, "image_folder": _image_folder, "mnist": _mnist}
_OTHERS = {
    "model.module": "{_target_: torch.nn.Identity}",
    "model.layers": "{more: {_target_: torch.nn.Tanh}}",
    "model.keywords": "{scale: 2}",
    "model.output": "first",
    "model.freeze": "[head]",
    "model.tie": "[[hidden.0.linear.weight,hidden.1.linear.weight]]",
    "model.loss._target_": "support.scripts.noisy_loss",
    "model.reduction": "sum",
    "model.frozen_dtype": "bf16",
    "model.offload": "always",
    "data.encoding": "utf-16",
    "data.batch_size": 3,
    "data.collate": "{_target_: support.changing.plus_one}",
    "data.sampler": "{_target_: support.changing.first_three}",
    "data.predict": "{_target_: support.datasets.vectors}",
    "metrics": "{mine: {_target_: support.changing.Largest}}",
    "adapter.kind": "lora",
    "adapter.dropout": 0.25,
}


class Trained:
    """A run of two steps. `others` has an override with another value for each key that it has stored."""

    def __init__(self, kind, folder):
        given, special = KINDS[kind](folder)
        self.run_dir = stagewise.train(stagewise.compose([*given, *QUICK, "trainer.steps=2"]), folder / "run").run_dir
        special.setdefault("model.weights", "null")
        (described,) = self.run_dir.glob("*/stagewise.json")
        stored = dict(flat_keys(json.loads(described.read_text())["reusable"]))
        self.others = {key: f"++{key}={_other(key, value, _OTHERS | special)}" for key, value in stored.items()}
        if kind == "chat":
            again = stagewise.train(stagewise.compose([*given, *QUICK, "trainer.steps=1", "seed=5"]), folder / "again")
            shutil.copytree(again.run_dir / "adapter", folder / "peft", ignore=shutil.ignore_patterns("stagewise.json"))


def _other(key, value, special):
    if key in special:
        return special[key]
    if isinstance(value, bool):
        return str(not value).lower()
    if isinstance(value, int | float):
        return value + (1 if isinstance(value, int) else 0.25)
    if key.endswith("._target_"):
        return "support.datasets.vectors" if key.startswith("data.") else "torch.nn.Identity"
    if key.startswith("model.layers.") and str(value).startswith("${"):
        return 0.5 if key.endswith(".dropout") else 3
    assert isinstance(value, str), f"Add another value for {key} to support/inherited.py."
    return "other"
