"""Estimates what packed sequences cost. Time follows from a typical micro-batch, and memory from the longest."""

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.config.schema import DEFAULT_NEW_TOKENS, Spec
from stagewise.data.packing import pack, packed_input
from stagewise.planning.costs import FLOPS_PER_ELEMENT, LOGITS_AT_ONCE, PROMPT_TOKENS, LayerProfile, cache_room
from stagewise.training.datasets import Datasets

_HEAD_SHARE = 0.6  # one large product takes less time for its operations than a block's many small ones
_DECODED = 8  # prompts in the pass that is profiled
_BATCHES = 32  # batches that are looked at


@dataclass(frozen=True)
class Workload:
    """The input of a typical micro-batch, and how many times as long the longest is."""

    typical: dict[str, torch.Tensor]
    longest_ratio: float
    batch_tokens: int | None
    cache_shape: tuple[int, int] = (0, 0)  # as in `ModelProfile`


def packed_workload(spec: Spec, datasets: Datasets) -> Workload:
    if spec.action_traits.generates:
        return _generation_workload(spec, datasets)
    batches = [pack(batch, spec.trainer.microbatches) for batch in itertools.islice(datasets.main.batches(), _BATCHES)]
    inputs = [input for batch in batches for input in batch.inputs]
    lengths = [input["input_ids"].numel() for input in inputs]
    length, scored = round(statistics.mean(lengths)), round(statistics.mean(len(input["scored"]) for input in inputs))
    count = min(length, batches[0].sizes[0])
    typical = packed_input(torch.zeros(length, dtype=torch.long).tensor_split(count), torch.arange(scored))
    return Workload(typical, max(lengths) / length, round(sum(lengths) / len(batches)))


def _generation_workload(spec: Spec, datasets: Datasets) -> Workload:
    """Return the load of generation. Time follows from a decode step, and memory from the longest prefill."""
    assert datasets.processor
    prompts = datasets.main.dataset
    at_once = min(prompts.count, spec.data.batch_size)
    positions = min(
        prompts.longest + (spec.generate.max_new_tokens or DEFAULT_NEW_TOKENS), datasets.processor.positions
    )
    read_at_once = min(PROMPT_TOKENS + prompts.longest, at_once * prompts.longest)
    typical = packed_input([torch.zeros(1, dtype=torch.long)] * _DECODED)
    return Workload(typical, max(1.0, read_at_once / _DECODED), None, (at_once, cache_room(positions)))


def add_head(last: LayerProfile, builder: Any, load: Workload) -> None:
    """Add the output layer's cost to the last layer's, since it runs with the loss, where profiling does not see it."""
    vocabulary, width = builder.model.get_output_embeddings().weight.shape
    logits = len(load.typical["scored"]) * vocabulary
    last.work += _HEAD_SHARE * logits * (2 * width + 2 * FLOPS_PER_ELEMENT)
    last.passes = max(2, last.passes)
    last.passing_bytes = 4 * round(min(logits * load.longest_ratio, LOGITS_AT_ONCE)) * (3 if last.trainable else 1)
