"""Rows and rewards for the tiny chat models, and TRL's trainers as the oracle."""

import json
import math
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

import stagewise
from stagewise.common.extras import library

from support.chats import WORDS, conversations, open_model, write_jsonl

SYSTEM = {"role": "system", "content": " ".join(WORDS * 3)}  # long enough for a trunk


def pairs(count=8):
    def answer(text):
        return [{"role": "assistant", "content": text}]

    return [
        {
            "prompt": [SYSTEM, *chat[:-1]],
            "chosen": chat[-1:],
            "rejected": answer(f"{chat[-1]['content'][:2]} w{n}"),
        }
        for n, chat in enumerate(conversations(count))
    ]


def tasks(folder, count=6):
    """Every third is `flat`: its answers all get the same reward."""
    return [
        {"prompt": [SYSTEM, chat[0]], "flat": number % 3 == 1, "folder": str(folder)}
        for number, chat in enumerate(conversations(count))
    ]


def low_words(completions, flat, **_):
    words = [answer[0]["content"].split() for answer in completions]
    return [0.1 if same else sum(len(word) < 3 for word in own) for own, same in zip(words, flat, strict=True)]


async def is_long(completion_ids, flat, log_metric, trainer_state, **_):
    log_metric("step", trainer_state.global_step)
    return [None if same else float(len(tokens) > 4) for tokens, same in zip(completion_ids, flat, strict=True)]


def recorded(completion_ids, folder, trainer_state, **_):
    """Writes down each step's answers, and in which process."""
    if len(completion_ids) > 3:
        record = {"pid": os.getpid(), "answers": completion_ids}
        Path(folder[0], f"answers-{trainer_state.global_step}.json").write_text(json.dumps(record))
    return [None] * len(completion_ids)


def breaks_once(folder, flat, trainer_state, **_):
    if trainer_state.global_step == 2 and not Path(folder[0], "mended").exists():
        return [math.nan if same else 0.0 for same in flat]
    return [None] * len(flat)


def ends_a_child(completions, **_):
    """Does what a reward does that runs an answer's code with a time limit."""
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    return [None] * len(completions)


def answers_in(folder, steps):
    return [json.loads(Path(folder, f"answers-{step}.json").read_text())["answers"] for step in range(steps)]


def job(folder, model, objective, rows, *overrides):
    file = write_jsonl(folder / f"{objective}.jsonl", rows)
    basics = ["model=huggingface", f"model.name={model}", "adapter=lora", f"objective={objective}", "data=chat"]
    basics += [f"data.path={file}", "data.val_fraction=0", "data.shuffle=false", "trainer.threads=1"]
    basics += ["optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.5", "trainer.microbatches=3"]
    return stagewise.compose([*basics, *overrides])


def trained_adapter(model, folder):
    peft = library("peft")
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(open_model(model)[0], settings).save_pretrained(folder)
    return folder


def train_with_trl(config, rows, folder, answers=None, rewards=()):
    """The log of each step, and the trained tensors. With `answers`, it is GRPO, which gets those for its own."""
    import datasets
    import trl

    peft, (model, tokenizer) = library("peft"), open_model(config.model.name)
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_grad_norm": 0,
        "report_to": "none",
    }
    settings |= {"max_steps": config.trainer.steps, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"lr_scheduler_type": "constant", "beta": config.objective.beta}
    more = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if config.adapter.get("weights"):
        model = peft.PeftModel.from_pretrained(model, config.adapter.weights, is_trainable=True)
    elif config.adapter.kind == "lora":
        more["peft_config"] = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    else:
        more["ref_model"] = open_model(config.model.name)[0]
    if answers is None:
        settings |= {"loss_type": config.objective.loss, "train_sampling_strategy": "sequential"}
        arguments = trl.DPOConfig(folder, per_device_train_batch_size=config.data.batch_size, **settings)
        trainer = trl.DPOTrainer(model, args=arguments, **more)
    else:
        count, waiting = config.objective.generations, iter(answers)
        settings |= {"num_generations": count, "shuffle_dataset": False, "temperature": config.generate.temperature}
        arguments = trl.GRPOConfig(folder, per_device_train_batch_size=config.data.batch_size * count, **settings)
        trainer = trl.GRPOTrainer(model, list(rewards), arguments, **more)
        trainer._generate_single_turn = lambda *_, **__: (next(waiting), None, None)
    if "peft_config" in more:
        initial = {name: own for name, own in stagewise.build_model(config).state_dict().items() if "lora_" in name}
        assert not trainer.model.base_model.model.load_state_dict(initial, strict=False).unexpected_keys
    trained = [own for own in trainer.model.parameters() if own.requires_grad]
    trainer.optimizer = torch.optim.SGD(trained, config.optimizer.lr, momentum=config.optimizer.momentum)
    trainer.train()
    tensors = trainer.model.state_dict() if "ref_model" in more else peft.get_peft_model_state_dict(trainer.model)
    return trainer.state.log_history[:-1], tensors
