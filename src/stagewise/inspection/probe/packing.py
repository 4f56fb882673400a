"""Finds out whether a language model's logits stay the same with packing, our KV cache and shared prefixes."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.data.packing import packed_input, spanned_input
from stagewise.data.tree_packing import Packer
from stagewise.huggingface.conversion import sketch_for
from stagewise.huggingface.head import Head
from stagewise.huggingface.kv_cache import KVCache, Span
from stagewise.huggingface.packed import pack_model
from stagewise.huggingface.rope import static_length
from stagewise.inspection.probe.stand_ins import LARGE, StandIns
from stagewise.inspection.probe.state import keeps_state
from stagewise.kernels.products import is_fused_experts
from stagewise.model.existing import ModuleBuilder
from stagewise.model.no_randomness import NoRandomness
from stagewise.model.remembering import remembered
from stagewise.storage.resolved_model import ResolvedModel

_LENGTHS = (9, 4, 7)
# Settings that count only beyond some length, by their names. They are made so short that they count here.
_LIMITS = re.compile(r".*window(_size|_len)?|attention_chunk_size|floor_scale|.*_n_floor")
_SHORT = 3
_TOLERANCE = 1e-3
_ANY_LENGTH = 1 << 40
_LOUDER = 30.0  # a soft cap changes only large logits


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the trial has found."""

    obstacle: str | None  # why the model cannot be packed
    draws_random: bool = True
    sharing_limit: int = 0  # as in `ResolvedModel`, if the model draws no random numbers


@remembered
def try_packing(resolved: ResolvedModel, seed: int, trains: bool) -> Verdict:
    """Compare the packed model with the model as it is.

    Run it in a process of its own. No large weight is made, so it needs less memory than any worker does.
    """
    assert resolved.module
    config = json.dumps(json.loads(resolved.module["config"], object_hook=_with_short_windows))
    module = {**resolved.module, "config": config}
    if any(map(is_fused_experts, sketch_for(resolved).modules())):
        module["experts_implementation"] = "eager"  # the others read all experts at once, and give the same
    builder = ModuleBuilder(dataclasses.replace(resolved, module=module, adapter=None), seed)
    model: Any = builder.model
    _keep_one_block_of_each_kind(model)
    builder.fill([*model.buffers(), *(parameter for parameter in model.parameters() if parameter.numel() <= LARGE)])
    vocabulary = model.config.get_text_config().vocab_size
    chats = [torch.randint(vocabulary, (length,)) for length in _LENGTHS]
    model.train(trains).get_output_embeddings().register_forward_hook(lambda _, __, logits: logits * _LOUDER)

    def logits_of(chat: Tensor) -> Tensor:
        return model(input_ids=chat[None], use_cache=False).logits[0]

    with torch.no_grad(), StandIns(model, shake=True).in_use(), NoRandomness() as draws, KVCache().in_use():
        alone = list(map(logits_of, chats))
        if trains and keeps_state(model, lambda: logits_of(chats[-1])):
            return Verdict("this model changes its state with each call")
        # If sequences that see each other gave the same logits too, an agreement would show nothing.
        if not all(rows.isfinite().all() for rows in alone) or _agree(logits_of(torch.cat(chats)), torch.cat(alone)):
            return Verdict("a trial could not show that packed chats stay apart in this model")
        try:
            pack_model(model)
            agrees = all(_agree(packed, expected) for packed, expected in _ways(model, chats, alone))
        except Exception as error:
            print(f"The packed model failed: {error!r}")
            return Verdict("this model's layers do not take what packing needs")
        if not agrees:
            return Verdict("this model does not give the same logits that way")
        limit = static_length(model.config) or _ANY_LENGTH  # beyond it, a prefix's rotation depends on what follows
        return Verdict(None, draws.has_drawn, limit if _shares_prefixes(model, chats) else 0)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


def _ways(model: Any, chats: list[Tensor], alone: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    head = Head(model)
    yield head.logits(model(**packed_input(chats, torch.arange(sum(_LENGTHS))))), torch.cat(alone)
    starts = [Span(len(chat) - 1, 0, slot, slot) for slot, chat in enumerate(chats)]
    model(**spanned_input(torch.cat([chat[:-1] for chat in chats]), starts))
    ends = [span._replace(length=1, start=span.length) for span in starts]
    last = spanned_input(torch.cat([chat[-1:] for chat in chats]), ends)
    yield head.logits(model(**last)), torch.stack([logits[-1] for logits in alone])


def _shares_prefixes(model: Any, chats: list[Tensor]) -> bool:
    """Tell whether a branch gets all that it needs of its prefix through attention. A convolution would need more."""
    second = torch.cat([chats[0][:5], chats[1]])
    branches = [chats[0], second, torch.cat([second[:7], chats[2][:2]]), torch.cat([second[:1], chats[2]])]
    head, lengths = Head(model), list(map(len, branches))
    apart = head.logits(model(**packed_input(branches, torch.arange(sum(lengths)))))
    tree = Packer(1, 1, _ANY_LENGTH).pack(branches, branches)
    try:
        shared = head.logits(model(**tree.inputs[0]))[tree.target[0]["rows"]]
    except Exception as error:
        print(f"The model failed on shared prefixes: {error!r}")
        return False
    return all(_agree(shared[tree.target[0]["sequences"] == n], own) for n, own in enumerate(apart.split(lengths)))


def _with_short_windows(settings: dict[str, Any]) -> dict[str, Any]:
    limits = [name for name, value in settings.items() if type(value) is int and value > 0 and _LIMITS.fullmatch(name)]
    return settings | dict.fromkeys(limits, _SHORT)


def _keep_one_block_of_each_kind(model: Any) -> None:
    config = model.config.get_text_config()
    count = getattr(config, "num_hidden_layers", 0)
    types = getattr(config, "layer_types", None) or [None] * count
    if getattr(config, "num_kv_shared_layers", 0):  # its last blocks read what earlier ones have left
        return
    for blocks in [
        child for child in model.get_decoder().children() if isinstance(child, nn.ModuleList) and len(child) == count
    ]:
        kinds = [(kind, *map(type, block.modules())) for kind, block in zip(types, blocks, strict=False)]
        del blocks[max(2, 1 + max(map(kinds.index, kinds))) :]
