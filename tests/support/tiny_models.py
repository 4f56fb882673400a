"""A tiny random model of any causal-LM or image-text family of transformers, saved as publishers save theirs.

A family's default config is shrunk by the names of its settings. Where the defaults describe no working model, or
leave out what sets the published models apart, `support/tiny_settings.py` has the settings to use.
"""

import copy
import re
from string import ascii_letters, digits

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

from support.tiny_settings import AFTER_SHRINKING, BEFORE_SHRINKING, SIZES, VOCABULARY

IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ALL_FAMILIES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *IMAGE_TEXT})
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "decoder_layers", "encoder_layers")
_TOKEN = re.compile(r"(_id|_ids|token_index)$")
_USUAL_TOKENS = {"pad": 0, "bos": 1, "decoder_start": 1, "eos": 2}
_SPECIAL = ["<pad>", "<s>", "<end>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_MOST_ENTRIES = 5_000_000


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in IMAGE_TEXT else transformers.AutoModelForCausalLM


def tiny_config(family):
    usual = transformers.AutoConfig.for_model(family, **copy.deepcopy(BEFORE_SHRINKING.get(family, {})))
    return type(usual).from_dict(_shrunk(usual.to_dict(), {}))


def save_tiny_model(folder, family):
    """Write the model in bf16, with a tokenizer and a chat template. No weight is left at zero or one."""
    config, auto = tiny_config(family), auto_class(family)
    config.save_pretrained(folder)  # it stays if transformers cannot build the model
    with torch.device("meta"):
        sketch = auto.from_config(copy.deepcopy(config))
    sizes = {name: tensor.numel() for name, tensor in (*sketch.named_parameters(), *sketch.named_buffers())}
    if sum(sizes.values()) > _MOST_ENTRIES:
        raise ValueError(f"{max(sizes, key=sizes.get)} has not been shrunk: it has {max(sizes.values())} entries")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                weight += torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def _tokenizer():
    """Return one with a token for each letter. Some families open it with their own class, which must read it alike."""
    vocabulary = {token: number for number, token in enumerate([*_SPECIAL, *ascii_letters, *digits][:VOCABULARY])}
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    pieces.decoder = tokenizers.decoders.Fuse()
    pieces.add_special_tokens(_SPECIAL)
    named = {"pad_token": "<pad>", "unk_token": "<pad>", "bos_token": "<s>", "eos_token": "<end>"}
    return transformers.TokenizersBackend(tokenizer_object=pieces, chat_template=_TEMPLATE, **named)


def _shrunk(settings, tokens):
    """Shrink a config and its sections. `tokens` collects the new ids of marker tokens, such as that of an image."""
    small = {name: _shrunk_value(str(name), value, tokens) for name, value in settings.items()}
    small |= _fewer_layers(small)
    heads = settings.get("num_attention_heads")
    if type(heads) is int and settings.get("num_key_value_heads") not in (None, heads):
        small["num_key_value_heads"] = 1
    if small.get("qk_rope_head_dim") and "kv_lora_rank" in small and "qk_head_dim" in small:
        small["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in small else {}
    return _updated(small, copy.deepcopy(AFTER_SHRINKING.get(settings.get("model_type"), {})))


def _updated(settings, changes):
    sections = {name: settings[name] | new for name, new in changes.items() if isinstance(settings.get(name), dict)}
    return settings | changes | sections


def _shrunk_value(name, value, tokens):
    if isinstance(value, dict):
        return _shrunk(value, tokens)
    if isinstance(value, list | tuple):
        return [_shrunk_value(name, item, tokens) for item in value]
    if type(value) is float and re.search("drop|jitter", name):
        return 0.0
    if type(value) is not int or value < 0:
        return value
    if _TOKEN.search(name) and (usual := name.removesuffix("_token_id")) in _USUAL_TOKENS:
        return _USUAL_TOKENS[usual]
    if _TOKEN.search(name) and value > 2:
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    return next((min(size, value) for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)


def _fewer_layers(settings):
    """Keep the first layer of each kind, and two at least."""
    depths = {name: settings[name] for name in _DEPTHS if type(settings.get(name)) is int}
    lists = {
        name: value
        for name, value in settings.items()
        if isinstance(value, list) and len(value) > 2 and len(value) in depths.values()
    }
    kinds = list(zip(*(value for name, value in lists.items() if "type" in name or "rope_layers" in name), strict=True))
    kept = sorted(set(map(kinds.index, kinds)))
    kept = kept if len(kept) > 1 else [0, 1]
    fewer = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    if layers := {int(layer): changes for layer, changes in (settings.get("per_layer_config") or {}).items()}:
        fewer["per_layer_config"] = {new: layers[old] for new, old in enumerate(kept) if old in layers}
    return fewer | {name: min(depth, len(kept)) for name, depth in depths.items()}
