"""Estimates what packed sequences cost. Time follows from a typical micro-batch, and memory from the longest."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from stagewise.config.schema import DEFAULT_NEW_TOKENS, Spec
from stagewise.data.packing import packed_input
from stagewise.data.tree_packing import Packer
from stagewise.planning.costs import FLOPS_PER_ELEMENT, LOGITS_AT_ONCE, PROMPT_TOKENS, LayerProfile, cache_room
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.datasets import Datasets
from stagewise.training.objective import open_objective

_HEAD_SHARE = 0.6  # one large product takes less time for its operations than a block's many small ones
_DECODED = 8  # prompts in the pass that is profiled
_BATCHES = 32  # batches that are looked at


@dataclass(frozen=True)
class Workload:
    """The input of a typical micro-batch, and how many times as long the longest is."""

    typical: dict[str, torch.Tensor]
    longest_ratio: float
    batch_tokens: int | None
    cache_shape: tuple[int, int] = (0, 0)  # these four are as in `ModelProfile`
    trunk_ratio: float = 0.0
    batch_ratio: float = math.inf
    shared_fraction: float = 0.0
    samples: int = 0  # into which a training batch can be divided


def packed_workload(spec: Spec, model: ResolvedModel, datasets: Datasets) -> Workload:
    if spec.action_traits.generates:
        return _generation_workload(spec, datasets)
    objective = open_objective(spec, model)
    objective.open(datasets)
    packer = Packer.of_run(spec, model, spec.partition.replicas)
    batches = list(map(objective.sequences, itertools.islice(datasets.main.batches(), _BATCHES)))
    packed = [packer.pack(*batch) for batch in batches]
    lengths = [[input["input_ids"].numel() for input in batch.inputs] for batch in packed]
    units = [len(batch.tokens) // batch.together for batch in batches]
    rows = [len(row) for batch in batches for row in batch.tokens]
    # The plan counts no micro-batches for the trunk, so a typical one has a share of it.
    count, computed = sum(min(packer.count, own) for own in units), sum(map(sum, lengths))
    length = -(-computed // count)
    scored = min(length, -(-sum(len(input["scored"]) for batch in packed for input in batch.inputs) // count))
    spans = min(length, -(-len(batches[0].tokens) // packer.count))
    return Workload(
        typical=packed_input(torch.zeros(length, dtype=torch.long).tensor_split(spans), torch.arange(scored)),
        longest_ratio=max(map(max, lengths)) / length,
        batch_tokens=round(sum(rows) / len(batches)),
        cache_shape=(at_once, cache_room(max(rows))) if (at_once := objective.answers_at_once()) else (0, 0),
        trunk_ratio=max(sum(row[: batch.held]) for row, batch in zip(lengths, packed, strict=True)) / length,
        batch_ratio=max(map(sum, lengths)) / length,
        shared_fraction=1 - computed / sum(rows),
        samples=units[0],
    )


def _generation_workload(spec: Spec, datasets: Datasets) -> Workload:
    """Return the load of generation. Time follows from a decode step, and memory from the longest prefill."""
    assert datasets.processor
    prompts = datasets.main.dataset
    at_once = min(prompts.count or 1, spec.data.batch_size)  # a conversation has no prompts yet
    longest = prompts.longest or PROMPT_TOKENS
    positions = min(longest + (spec.generate.max_new_tokens or DEFAULT_NEW_TOKENS), datasets.processor.positions)
    read_at_once = min(PROMPT_TOKENS + longest, at_once * longest)
    typical = packed_input([torch.zeros(1, dtype=torch.long)] * _DECODED)
    return Workload(typical, max(1.0, read_at_once / _DECODED), None, (at_once, cache_room(positions)))


def shape_of_head(builder: Any) -> tuple[int, int]:
    vocabulary, width = builder.model.get_output_embeddings().weight.shape
    return vocabulary, width


def add_head(last: LayerProfile, shape: tuple[int, int], load: Workload) -> None:
    """Add the output layer's cost to the last layer's, since it runs with the loss, where profiling does not see it."""
    vocabulary, width = shape
    logits = len(load.typical["scored"]) * vocabulary
    last.work += _HEAD_SHARE * logits * (2 * width + 2 * FLOPS_PER_ELEMENT)
    last.passes = max(2, last.passes)
    last.passing_bytes = 4 * round(min(logits * load.longest_ratio, LOGITS_AT_ONCE)) * (3 if last.trainable else 1)
