"""Runs a causal language model on sequences that lie end to end in one row, with no padding.

The model keeps its own layers. Its attention is ours: it keeps the sequences apart, and uses the KV cache when
generating. The output layer is left to head.py, so the model returns hidden states.
inspection/probe/packing.py checks that this is the same for the model at hand.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise._compat.dynamo import never_compiled
from stagewise.common.extras import library
from stagewise.data.packing import NO_SLOT
from stagewise.huggingface.kv_cache import KVCache, Span
from stagewise.huggingface.tree_attention import attend_in_tree
from stagewise.model.cost_counter import count_cached

_ATTENTION = "stagewise_packed"


def pack_model(model: Any) -> None:
    # On recent GPUs torch prefers cuDNN's attention, which builds a plan for each new length, and chats have many.
    # A worker runs no other model, so it is switched off for the process: that holds in compiled code too.
    torch.backends.cuda.enable_cudnn_sdp(False)
    library().AttentionInterface.register(_ATTENTION, attend)
    model.set_attn_implementation(_ATTENTION)
    vars(model)["forward"] = functools.partial(_forward, model)


def _forward(model: Any, input_ids: Tensor, position_ids: Tensor, spans: Tensor, scored: Tensor) -> Tensor:
    """Return the last hidden states at the positions `scored`. data/packing.py explains the arguments."""
    output = model.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False, packed_spans=spans)
    hidden = output.last_hidden_state[0].index_select(0, scored)
    model.get_output_embeddings()(hidden[:0])  # an empty call is enough to make it the last layer
    return hidden


@never_compiled  # every pass has other spans, which are read on the host
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_spans: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend within each sequence. As in transformers, heads are on the second axis, and on the third in the result."""
    # Refuse any further tensor. The probe could miss that it is ignored, as with a choice of keys in a short sequence.
    others |= {"attention_mask": attention_mask, "position_ids": None}
    if unknown := [name for name, given in others.items() if isinstance(given, Tensor)]:
        raise NotImplementedError(f"the packed attention takes no {unknown[0]}")
    count_cached(key, value)
    if query.is_meta:  # only costs are wanted, and the usual kernel's own form gives them best
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        return (query[..., :1] * key[..., :1] * value).transpose(1, 2).contiguous(), None
    spans, window = _on_host(packed_spans), sliding_window
    attention = functools.partial(_attention, dropout=dropout, scale=scaling, softcap=softcap)
    if spans[0].slot != NO_SLOT:
        return KVCache.current().layers[module].attend(query, key, value, spans, window, attention), None
    return attend_in_tree(module, (query, key, value), spans, window, attention, packed_spans), None


def _on_host(spans: Tensor) -> tuple[Span, ...]:
    """Return the rows as tuples. Copying from a device waits for it, so that is done once for all layers."""
    if spans.is_cpu or "listed" not in vars(spans):
        vars(spans)["listed"] = tuple(itertools.starmap(Span, spans.tolist()))
    return vars(spans)["listed"]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    """Compute attention, which is causal unless there is a mask."""
    causal = mask is None
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (softcap or not query.is_cpu):  # on a GPU, shared heads would rule the fast kernels out
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if not softcap:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal, scale=scale, enable_gqa=groups > 1
        )
    scores = torch.tanh(query @ key.transpose(2, 3) * ((scale or query.shape[3] ** -0.5) / softcap)) * softcap
    mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).tril() if causal else mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(3, dtype=torch.float32).to(value.dtype)
    return functional.dropout(weights, dropout) @ value
