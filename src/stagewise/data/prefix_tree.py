"""Finds the prefixes that a batch's sequences share, and groups the sequences into micro-batches.

A node is one token after one prefix, so sequences that begin alike begin with the same nodes. A prefix that several
micro-batches need goes into the trunk, which is computed before them. Nothing here depends on the tokens' values but
through their equality, since the shape of the result is sent to all stages.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stagewise.data.samples import Array

NO_NODE = -1
_WORTH_A_TRUNK = 64  # tokens that it must save, since it costs a micro-batch of its own
# Other stages wait for the first micro-batch and for the last. The next may be twice as long at no more cost.
_TAPER = (1 / 3, 2 / 3)
_WORTH_TAPERING = 128  # tokens in a micro-batch


class PrefixTree:
    """The token, position and parent of each node, and each sequence's path. Those over `limit` tokens share none."""

    def __init__(self, sequences: Sequence[Array], limit: int) -> None:
        ends = np.cumsum([len(tokens) for tokens in sequences])
        self.paths = [np.arange(end - len(tokens), end) for tokens, end in zip(sequences, ends, strict=True)]
        sharing = [number for number, tokens in enumerate(sequences) if len(tokens) <= limit]
        for earlier, later in itertools.pairwise(sorted(sharing, key=lambda number: sequences[number].tobytes())):
            shared = common_length([sequences[earlier], sequences[later]])
            self.paths[later][:shared] = self.paths[earlier][:shared]
        self.tokens = np.concatenate(sequences)
        self.positions = np.concatenate([np.arange(len(tokens)) for tokens in sequences])
        self.parents = np.concatenate([np.append(NO_NODE, path[:-1]) for path in self.paths])


def common_length(arrays: Sequence[Array]) -> int:
    """Return how many leading entries all arrays have in common."""
    length = min(map(len, arrays))
    starts = np.stack([array[:length] for array in arrays])
    return int(np.append((starts != starts[0]).any(0), True).argmax())


def without_repeats(paths: Sequence[Array]) -> Array:
    """Return the paths' nodes in the order in which they first appear, so that a parent precedes its children."""
    nodes = np.concatenate([np.zeros(0, int), *paths])
    return nodes[np.sort(np.unique(nodes, return_index=True)[1])]


def divide(
    units: Sequence[Array], stems: Sequence[Array], count: int, replicas: int, tapers: bool
) -> tuple[Array, list[list[int]]]:
    """Return the trunk's nodes, and up to `count` groups of units that have about equally many nodes beyond it.

    A unit has the nodes, with repeats, that must be in one micro-batch. Only its stem may go into the trunk. With
    `tapers`, there may be two more groups, so that those at the ends are short.
    """
    # Neither the trunk nor a group may take more memory than a micro-batch would with nothing shared.
    room = max(*map(len, units), sum(map(len, units)) // count)
    trunk = np.zeros(0, int)

    def size(bundle: list[int]) -> int:
        return len(np.setdiff1d(np.concatenate([units[unit] for unit in bundle]), trunk))

    everything = list(range(len(units)))
    waiting, bundles = [(-(total := size(everything)), everything)], []
    while waiting:
        negated, bundle = heapq.heappop(waiting)
        depth = common_length([stems[unit] for unit in bundle])
        if len(bundle) == 1 or (depth and -negated <= total / count):
            bundles.append(bundle)
            continue
        parts = _branches(bundle, stems, depth)
        if len(longer := without_repeats([trunk, stems[bundle[0]][:depth]])) <= room:
            trunk = longer
        elif -negated > room:
            parts = [list(itertools.chain(*half)) for half in (parts[::2], parts[1::2])]
        else:
            bundles.append(bundle)
            continue
        total += negated
        for part in parts:
            heapq.heappush(waiting, (-(nodes := size(part)), part))
            total += nodes
    if len(trunk) * (min(count, sum(size(bundle) > 0 for bundle in bundles)) - replicas) < _WORTH_A_TRUNK:
        trunk = trunk[:0]
    sizes = list(map(size, bundles))
    shares = [1.0] * min(count, filled := sum(map(bool, sizes)))
    if tapers and not len(trunk) and 2 < count <= filled - 2 and sum(sizes) >= _WORTH_TAPERING * count:
        shares = [*_TAPER, *shares[2:], *_TAPER]
    groups = balanced_groups(sizes, shares)
    return trunk, [[unit for bundle in group for unit in bundles[bundle]] for group in groups]


def _branches(bundle: list[int], stems: Sequence[Array], depth: int) -> list[list[int]]:
    """Return the units by their node at `depth`. One whose stem has ended is a branch by itself."""
    branches = defaultdict(list)
    for unit in bundle:
        branches[stems[unit][depth] if depth < len(stems[unit]) else ~unit].append(unit)
    return list(branches.values())


def balanced_groups(sizes: Sequence[int], shares: Sequence[float]) -> list[list[int]]:
    """Form groups with sizes in proportion to `shares`. The smallest go first and last, where the other stages wait."""
    groups: list[list[int]] = [[] for _ in shares]
    totals = [0] * len(shares)
    for member in sorted(range(len(sizes)), key=lambda member: -sizes[member]):
        _, chosen = min(((totals[n] + sizes[member]) / share, n) for n, share in enumerate(shares))
        groups[chosen].append(member)
        totals[chosen] += sizes[member]
    rising = [groups[n] for n in sorted(range(len(shares)), key=totals.__getitem__) if groups[n]]
    return [*rising[1::2], *rising[::2][::-1]]
