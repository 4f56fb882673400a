"""`action=export`: writes a run's model for transformers, vLLM, Ollama and llama.cpp. Worker 0 does it alone."""

import dataclasses
import shlex
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from stagewise.config.schema import Spec
from stagewise.config.stored_run import with_stored_base
from stagewise.data.chats.conversation import ASSISTANT, SYSTEM, USER, Chat
from stagewise.data.info import DataInfo
from stagewise.errors import shown_path
from stagewise.generation.settings import Settings
from stagewise.huggingface.chat_template import TEMPLATE_FILE
from stagewise.huggingface.folder import CONFIG, companions, find_folder
from stagewise.huggingface.modelfile import frame_of, modelfile
from stagewise.huggingface.ollama_tokenizer import state_added_tokens, state_splitting
from stagewise.huggingface.serving import config_text
from stagewise.inspection.resolving import resolve_model
from stagewise.messages import protocol
from stagewise.storage.checkpoints import MANIFEST, find_checkpoint
from stagewise.storage.export import drafting
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import bytes_an_entry
from stagewise.storage.weights import Weights, open_weights
from stagewise.training.datasets import Datasets
from stagewise.unsplit.merging import Merge
from stagewise.unsplit.model import stored_for, stored_model

MODELFILE = "Modelfile"


def export_model(spec: Spec, folder: Path, report: Callable[[protocol.Report], None]) -> None:
    weights = open_weights(spec.model.weights) if spec.model.weights else None
    if spec.trainer.resume:
        weights = Weights.of(find_checkpoint(spec.trainer.resume, warnings.warn))
    start = weights.description if weights else {}
    spec, datasets = with_stored_base(spec, start, bool(spec.trainer.resume)), None
    if (start.get("model", {}).get("module") or {}).get("task", "").endswith("_classification"):
        model = _classifier(spec)
    else:
        # A prompt stands in for the data, so that the model is opened as action=generate opens it.
        asked = dataclasses.replace(spec, generate=dataclasses.replace(spec.generate, prompt="Hello"))
        datasets = Datasets(asked, start.get("fitted"))
        batch = datasets.sample()
        model = resolve_model(spec, datasets, batch, DataInfo(datasets.main, batch, {}), start)
    layers, stored = stored_for(model, weights)
    merge = Merge(model, layers, stored, fingerprints=weights.left_out if weights else None)
    dtype = model.published_dtype or ("bfloat16" if bytes_an_entry(stored.values()) == 2 else "float32")
    files = dataclasses.replace(model.files, texts=model.files.texts | {CONFIG: config_text(merge.config(), dtype)})
    with drafting(folder, files, is_whole=True) as draft:
        problem = _add_generation_files(spec, datasets, draft) if datasets else None
        merge.write(draft, getattr(torch, dtype), lambda: report(protocol.Progress()))
    step = f" of step {start['step']}" if "step" in start else ""
    commands = _next_commands(folder, datasets)
    report(protocol.Note(f"Wrote the model{step} to {shown_path(folder)}, in {dtype}.{commands}"))
    if problem:
        report(protocol.Warn(problem))


def _classifier(spec: Spec) -> ResolvedModel:
    """Return a classifier as its run stored it. Resolving it anew would need its data."""
    model, _, folders = stored_model(Path(spec.trainer.resume or str(spec.model.weights)).expanduser())
    small_files = (companions(folder) for folder in folders if not (folder / MANIFEST).exists())
    copies = next(filter(None, small_files), None)
    copies = copies or companions(find_folder(str(model.name), model.revision, with_weights=False))
    return dataclasses.replace(model, files=dataclasses.replace(model.files, copies=copies))


def _add_generation_files(spec: Spec, datasets: Datasets, draft: Path) -> str | None:
    """Write the end tokens and the Modelfile, and return what Ollama will not do as stagewise does."""
    source, prompts, settings = datasets.processor, datasets.main.dataset, datasets.generation_settings({})
    assert source
    source.generation_config.eos_token_id = settings.end_tokens or None
    source.generation_config.to_json_file(draft / "generation_config.json")
    if source.task != "causal_lm":
        return None
    tokenizer, template = source.tokenizer, "{{ .Prompt }}"
    adds_start = prompts.template.start_token is not None
    if prompts.has_template:
        (draft / TEMPLATE_FILE).write_text(prompts.template.text, encoding="utf-8")
        adds_start = adds_start and _prompt(prompts, None, ["Hello"]).startswith(tokenizer.bos_token)
        added = tokenizer.bos_token if adds_start else ""  # by Ollama itself
        if not (frame := frame_of(lambda system, turns: _prompt(prompts, system, turns).removeprefix(added))):
            return (
                f"There is no {MODELFILE}: this chat template does more than put fixed texts around the messages, so "
                "Ollama's prompts would not be the trained ones. vLLM and llama.cpp run the template itself."
            )
        template = frame.go_template()
    state_added_tokens(draft, adds_start)
    stops = [*tokenizer.convert_ids_to_tokens(settings.end_tokens), *settings.stop]
    stops += getattr(settings.stop_strings, "stop_strings", ())
    text = modelfile(
        template, spec.generate.system, _parameters(spec, settings), list(dict.fromkeys(filter(None, stops)))
    )
    (draft / MODELFILE).write_text(text, encoding="utf-8")
    return state_splitting(draft, tokenizer)


def _prompt(prompts: Any, system: str | None, turns: Sequence[str]) -> str:
    messages = [{"role": SYSTEM, "content": system}] if system else []
    messages += [{"role": (USER, ASSISTANT)[number % 2], "content": text} for number, text in enumerate(turns)]
    return prompts.template.turns(Chat(messages=messages)).prompt(len(messages))


def _parameters(spec: Spec, settings: Settings) -> dict[str, Any]:
    """Return the settings with which Ollama chooses tokens as action=generate does. Its own defaults sample."""
    config = settings.config or {}
    chosen = {"temperature": settings.temperature, "repeat_penalty": config.get("repetition_penalty", 1)}
    if chosen["repeat_penalty"] != 1:
        chosen["repeat_last_n"] = -1  # all of the text counts
    if settings.temperature:
        chosen |= {"top_p": settings.top_p, "top_k": config.get("top_k", 0), "min_p": config.get("min_p", 0)}
    return chosen | ({"num_predict": spec.generate.max_new_tokens} if spec.generate.max_new_tokens else {})


def _next_commands(folder: Path, datasets: Datasets | None) -> str:
    if not (datasets and datasets.processor and datasets.processor.task == "causal_lm"):
        return " transformers' from_pretrained opens it."
    whole, recipe, gguf = (shlex.quote(f"{shown_path(folder)}{end}") for end in ("", f"/{MODELFILE}", "/model.gguf"))
    ollama = f"\n  Ollama:    ollama create my-model -f {recipe} && ollama run my-model"
    return (
        f" To run it:{ollama if (folder / MODELFILE).exists() else ''}\n  vLLM:      vllm serve {whole}"
        f"\n  llama.cpp: python convert_hf_to_gguf.py {whole} --outfile {gguf} && llama-cli -m {gguf}"
    )
