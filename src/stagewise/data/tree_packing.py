"""Packs labelled sequences into micro-batches in which a shared prefix is computed once.

The inputs are those of packing.py. To the pipeline, each micro-batch is one sample, and its target is a dict:

labels      for each of the input's `scored` places, the token to predict; a place is there once for each distinct label
rows        for each labelled token of the original sequences, its index in `labels`; shared tokens have the same one
sequences   for each of those tokens, the number of its sequence in the batch

The *trunk* is the prefixes that several micro-batches need. It comes first, in the held micro-batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise.config.schema import Spec
from stagewise.data.flat import IGNORED
from stagewise.data.microbatches import Microbatches
from stagewise.data.packing import NO_SLOT
from stagewise.data.prefix_tree import NO_NODE, PrefixTree, common_length, divide, without_repeats
from stagewise.data.samples import Array
from stagewise.planning.microbatching import may_choose_for_speed
from stagewise.storage.resolved_model import ResolvedModel

_SHORTEST_PIECE = 64  # tokens of the trunk that make a micro-batch


class Sequences(NamedTuple):
    """The arguments of `Packer.pack`. A label is the next token, or IGNORED."""

    tokens: list[Tensor]
    labels: list[Tensor]
    together: int = 1


@dataclass(frozen=True)
class Packer:
    """Makes up to `count` micro-batches, after any for the trunk. Only sequences of up to `limit` tokens share."""

    count: int
    replicas: int
    limit: int
    tapers: bool = False  # the first and last micro-batches may be shorter, since the other stages wait for those

    @classmethod
    def of_run(cls, spec: Spec, model: ResolvedModel, replicas: int) -> "Packer":
        """Return the packer for a run's settings."""
        # Taper only where a count was not asked for, and on a CPU, where a micro-batch has little fixed cost.
        is_piped = spec.partition.replica_size > 1 and replicas == 1 and not torch.accelerator.is_available()
        tapers = is_piped and may_choose_for_speed(spec) and not model.draws_random
        return cls(spec.trainer.microbatches, replicas, model.sharing_limit, tapers)

    def pack(self, sequences: Sequence[Tensor], labels: Sequence[Tensor], together: int = 1) -> Microbatches:
        """Pack the sequences. If `together` is above 1, each run of that many is scored in one micro-batch."""
        tree = PrefixTree([tokens.numpy() for tokens in sequences], self.limit)
        wanted = [row.numpy() for row in labels]
        units = [range(first, first + together) for first in range(0, len(sequences), together)]
        nodes = [np.concatenate([tree.paths[number] for number in unit]) for unit in units]
        trunk, groups = divide(nodes, _stems(tree, units, wanted), self.count, self.replicas, self.tapers)
        members = [[number for unit in group for number in units[unit]] for group in groups]
        branches = [without_repeats([trunk, *(tree.paths[n] for n in group)])[len(trunk) :] for group in members]
        # While the trunk's first piece is computed, the later stages wait. So a piece is no longer than a branch.
        held = min(-(-len(trunk) * len(branches) // sum(map(len, branches))), len(trunk) // _SHORTEST_PIECE)
        pieces = np.array_split(trunk, max(1, held)) if len(trunk) else []
        inputs, targets = [], []
        for share in filter(len, np.array_split(np.arange(len(groups)), self.replicas)):  # each needs the trunk
            layout = _Layout(tree, wanted)
            everyone = [number for group in share for number in members[group]]
            for part, scored in [*((piece, everyone) for piece in pieces), *((branches[n], members[n]) for n in share)]:
                input, target = layout.microbatch(part, scored)
                inputs.append(input)
                targets.append(target)
        return Microbatches([1] * len(inputs), inputs, targets, ["items"], len(pieces))


def unpadded(input: dict[str, Tensor], target: Tensor) -> Sequences:
    """Return the sequences of a batch that is padded on the right, and their labels."""
    lengths = input["attention_mask"].sum(1).tolist()
    sequences, labels = (
        [row[:length] for row, length in zip(part, lengths, strict=True)] for part in (input["input_ids"], target)
    )
    return Sequences(sequences, labels)


def _stems(tree: PrefixTree, units: Sequence[range], labels: Sequence[Array]) -> list[Array]:
    """Return each unit's nodes that the trunk may take. The last is left, so that the trunk is never all there is."""
    stems = [tree.paths[unit[0]][: common_length([tree.paths[number][:-1] for number in unit])] for unit in units]
    if len(units[0]) == 1:
        return stems
    is_scored = np.zeros(len(tree.tokens), bool)
    is_scored[np.concatenate(tree.paths)[np.concatenate(labels) != IGNORED]] = True
    return [stem[: np.append(is_scored[stem], True).argmax()] for stem in stems]


class _Layout:
    """Lays out one replica's micro-batches in order, and numbers their spans throughout."""

    def __init__(self, tree: PrefixTree, labels: Sequence[Array]) -> None:
        self._tree, self._labels = tree, labels
        self._span_of, self._spans = np.zeros_like(tree.parents), 0

    def microbatch(self, nodes: Array, sequences: list[int]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the input for the nodes, and the target for those labels of the sequences that lie on them."""
        tree, places = self._tree, np.full_like(self._tree.parents, NO_NODE)
        places[nodes] = np.arange(len(nodes))
        place = places[np.concatenate([tree.paths[number] for number in sequences])]
        label = np.concatenate([self._labels[number] for number in sequences])
        owner = np.repeat(sequences, [len(tree.paths[number]) for number in sequences])
        counted = (place != NO_NODE) & (label != IGNORED)
        # Equal labels at one place are scored once.
        _, first, rows = np.unique((place << 32 | label)[counted], return_index=True, return_inverse=True)
        input = {
            "input_ids": tree.tokens[nodes][None],
            "position_ids": tree.positions[nodes][None],
            "spans": self._as_spans(nodes),
            "scored": place[counted][first],
        }
        target = {"labels": label[counted][first], "rows": rows, "sequences": owner[counted]}
        return _as_tensors(input), _as_tensors(target)

    def _as_spans(self, nodes: Array) -> Array:
        parents = self._tree.parents[nodes]
        firsts = np.flatnonzero(np.append(True, parents[1:] != nodes[:-1]))
        lengths, numbers = np.diff(firsts, append=len(nodes)), self._spans + np.arange(len(firsts))
        self._span_of[nodes], self._spans = np.repeat(numbers, lengths), self._spans + len(firsts)
        starts = self._tree.positions[nodes[firsts]]
        sources = np.where(starts > 0, self._span_of[parents[firsts]], NO_SLOT)
        return np.stack([lengths, starts, np.full_like(starts, NO_SLOT), sources, numbers], 1)


def _as_tensors(arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
