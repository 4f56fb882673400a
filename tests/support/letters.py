"""A tokenizer with a token for each letter, so that tests can state as text what is trained on."""

import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from stagewise.data.chat import chat
from stagewise.huggingface.chat_template import ChatTemplate

from support.chats import write_jsonl

SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"


def template(body="{{ m.content }}" + CALLS, prompt="", end="<|end|>", start=TOOLS):
    """`body` renders the message `m`, and `prompt` is added to the generation prompt."""
    turns = start + "{% for m in messages %}<|{{ m.role }}|>" + body + end + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"


def tokenizer(text=None, special=(), added=(), merges=(), eos="</s>", adds_bos=False):
    import tokenizers
    import transformers

    letters = [*map(chr, range(32, 127)), *"\né"]
    words = dict.fromkeys([*SPECIAL, *letters, *map("".join, merges), *special])
    pieces = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(words, itertools.count())), list(merges), unk_token="<unk>")
    )
    pieces.decoder = tokenizers.decoders.Fuse()
    pieces.add_special_tokens([*SPECIAL, *special])
    pieces.add_tokens(list(added))
    if adds_bos:
        pieces.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    named = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": eos}
    return transformers.TokenizersBackend(tokenizer_object=pieces, chat_template=text or template(), **named)


def processor_of(words, stops=(), max_length=4096):
    """What a dataset needs of a pretrained model."""
    identity = repr((hash(words.backend_tokenizer.to_str()), words.eos_token))
    return SimpleNamespace(
        words=words,
        template=ChatTemplate(words, identity, stops),
        tokenize=lambda text: words.encode(text, add_special_tokens=False),
        identity=identity,
        task="causal_lm",
        max_length=max_length,
        positions=max_length,
        only_plans=False,
        token_range=None,
    )


def processor(text=None, **options):
    return processor_of(tokenizer(text, **options))


def spelled(tokens, words):
    """The tokens as text. An ordinary token that starts an added one's spelling is followed by a backslash."""
    added, pieces = words.get_added_vocab(), words.convert_ids_to_tokens(list(map(int, tokens)))
    return "".join(
        piece + "\\" * (piece not in added and "".join(pieces[place : place + 30]).startswith(tuple(added)))
        for place, piece in enumerate(pieces)
    )


def sequences(dataset):
    return [own for (sample,) in dataset.__getitems__(list(range(len(dataset)))) for own in sample]


def marked(dataset, words):
    """Each sequence as text, with the trained parts in double brackets."""
    texts = []
    for stored in sequences(dataset):
        runs = np.split(stored, np.flatnonzero(np.diff(stored >= 0)) + 1)
        texts.append("".join(f"[[{spelled(run, words)}]]" if run[0] >= 0 else spelled(~run, words) for run in runs))
    return texts


def dataset_of(rows, model, **options):
    """`rows` is a path, a list of paths, or a list of rows."""
    with tempfile.TemporaryDirectory() as folder:
        is_rows = isinstance(rows, list) and not isinstance(rows[0], Path)
        path = write_jsonl(Path(folder, "rows.jsonl"), rows) if is_rows else rows
        path = list(map(str, path)) if isinstance(path, list) else str(path)
        return chat(path, processor=model, **{"val_fraction": 0, **options})


def trained(rows, model, **options):
    return marked(dataset_of(rows, model, **options), model.words)


def turns(*texts):
    """Messages in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def row(*texts):
    return {"messages": turns(*texts)}
