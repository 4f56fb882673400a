"""Attention for spans that form a tree: each sees its own earlier tokens, and the prefix that it has from another."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise.huggingface.kv_cache import Span
from stagewise.model.carried import leave, take

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # it is causal where there is no mask


def attend_in_tree(
    module: nn.Module,
    parts: Sequence[Tensor],
    spans: Sequence[Span],
    window: int | None,
    attention: Attention,
    packed_spans: Tensor,
) -> Tensor:
    """Attend with the queries, keys and values in `parts`, and return the result with the heads on the third axis.

    A span's prefix is in an earlier span of this micro-batch, or else in a held one, which has left it in `Carried`.
    """
    masks = vars(packed_spans).setdefault("masks", {})  # all layers get this tensor, so they share the masks
    lengths = [span.length for span in spans]
    pieces = zip(*(part.split(lengths, 2) if len(spans) > 1 else [part] for part in parts), strict=True)
    seen: dict[int, list[Tensor]] = {}  # by span, the keys and values from position 0 to its end
    results = []
    for span, (query, *visible) in zip(spans, pieces, strict=True):
        if span.start:
            pairs = zip(seen.get(span.source) or take((module, span.source)), visible, strict=True)
            visible = [torch.cat([old[:, :, : span.start].to(new.dtype), new], 2) for old, new in pairs]
        seen[span.number] = key, value = visible
        leave((module, span.number), visible)
        if (window and key.shape[2] > window) or 2 * span.start > span.length:
            if (form := (span.start, span.length, window, query.dtype)) not in masks:
                masks[form] = _mask(span, window, query)
            result = attention(query, key, value, masks[form])
        elif span.start:  # causal kernels skip the hidden half, which repays a few idle queries
            result = attention(functional.pad(query, (0, 0, span.start, 0)), key, value, None)[:, :, span.start :]
        else:
            result = attention(query, key, value, None)
        results.append(result.transpose(1, 2))
    return torch.cat(results, 1) if len(results) > 1 else results[0]


def _mask(span: Span, window: int | None, query: Tensor) -> Tensor:
    """Return what is added to the scores. From booleans, each layer would make and keep its own such tensor."""
    is_seen = query.new_ones(span.length, span.start + span.length, dtype=torch.bool).tril(span.start)
    is_seen = is_seen.triu(span.start + 1 - window) if window else is_seen
    return query.new_zeros(is_seen.shape).masked_fill_(~is_seen, -torch.inf)
