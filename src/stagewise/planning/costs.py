"""What is known of a model's layers and of the workers, as plain numbers."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stagewise.planning.plan import Behaviour, Layer
from stagewise.planning.simulation import LinkSpeed, Times

INT8_BLOCK = 128  # elements that share one scale
LOGITS_AT_ONCE = 1 << 24  # that a packed model's output layer makes on a CPU
PIECE_BYTES = 8 << 20  # of a streamed weight, that are read at a time
_WORTH_A_NOTE = 0.05  # of a batch's tokens
PROMPT_TOKENS = 512  # generating stops adding prompts to a pass once it has this many tokens


def cache_room(positions: int) -> int:
    """Return how many positions a KV cache makes room for when it needs this many, so that it seldom grows."""
    return positions + max(64, positions // 4)


@dataclass(frozen=True)
class ValueProfile:
    shapes: str
    elements: int  # of floating-point tensors
    float_bytes: int
    other_bytes: int
    gradient_bytes: int
    raw: bool  # it holds the batch's input, changed by no parameter or only looked up in an embedding
    outline: Any  # enough to make a stand-in for it; None if it cannot cross a cut

    def wire_bytes(self, compression: str) -> tuple[float, float]:
        """Return the bytes that the value takes on the wire, and those that its gradient takes."""
        width = {"bf16": 2.0, "int8": 1 + 4 / INT8_BLOCK}.get(compression)
        share = min(1.0, self.elements * width / self.float_bytes) if width and self.float_bytes else 1.0
        return self.float_bytes * share + self.other_bytes, self.gradient_bytes * share


@dataclass(frozen=True)
class MatrixProfile:
    """A weight that takes less memory if it is frozen."""

    name: str  # the one that stands for it everywhere
    entries: int
    sides: int  # its rows and columns together
    is_frozen: bool
    is_quantizable: bool
    held_bytes: float
    is_lookup: bool = False  # only some of its rows are read, as of an embedding
    quantization: str | None = None  # in its file
    form: str | None = None  # that it is held in, if it is frozen and that is not fp32
    outputs: int = 0  # that it gives for each token, if it is a linear layer's


@dataclass
class LayerProfile:
    name: str
    state: dict[str, tuple[int, ...]]  # shapes of parameters and buffers, by name
    parameters: dict[str, int]  # sizes, by canonical name
    canonical: dict[str, str]  # for each of a parameter's names
    trainable: tuple[str, ...]
    has_batch_norm: bool
    state_bytes: int
    trainable_bytes: int
    # For one micro-batch:
    work: float = 0.0  # of the forward pass, in floating-point operations
    passes: int = 1  # 2 with input gradients, 3 with weight gradients too
    activation_bytes: int = 0  # kept for the backward pass
    passing_bytes: int = 0  # needed only while it runs
    matrices: tuple[MatrixProfile, ...] = ()
    cache_bytes: int = 0  # of the keys and values that generating keeps for one position


@dataclass(frozen=True)
class Labels:
    shapes: str
    size: int
    repeat_the_input: bool
    outline: Any  # of a micro-batch's


@dataclass(frozen=True)
class ModelProfile:
    """All that planning knows of the model. Worker 0 finds it out without allocating the whole model."""

    graph: tuple[Layer, ...]
    layers: tuple[LayerProfile, ...]
    values: dict[str, ValueProfile]  # lacks those after a layer that could not run
    labels: Labels
    microbatch_sizes: tuple[int, ...]
    optimizer_copies: float  # of each trained parameter, in the optimizer's state
    loss_needs_whole_batch: bool
    loss: LayerProfile | None = None
    behaviour: Behaviour = field(default_factory=Behaviour)
    stored_bytes: int = 4  # of an entry in the files that the weights come from
    process_bytes: int = 0  # that a worker takes with no layers
    tokens: int | None = None  # in a batch
    longest_ratio: float = 1.0  # the largest micro-batch, as a share of the one that was profiled
    trunk_ratio: float = 0.0  # likewise, the shared prefixes whose activations are held for a whole step
    batch_ratio: float = math.inf  # likewise, all micro-batches of the largest batch together
    shared_fraction: float = 0.0  # of a batch's tokens, which need no computing since their prefix is shared
    left_out: str = ""  # what the objective does besides the passes that were profiled
    cache_shape: tuple[int, int] = (0, 0)  # the prompts that are answered at once, and the most positions of each
    is_packed: bool = False
    has_adapter: bool = False

    @property
    def notes_on_sharing(self) -> list[str]:
        if self.shared_fraction < _WORTH_A_NOTE:
            return []
        return [f"Shared prefixes are computed once, which spares {self.shared_fraction:.0%} of the tokens."]

    @property
    def microbatch_tokens(self) -> float:
        """The tokens that are computed in a typical micro-batch of a language model."""
        return (self.tokens or 0) * (1 - self.shared_fraction) / len(self.microbatch_sizes)

    def full_cache_bytes(self, layer: LayerProfile) -> int:
        """Return the bytes of a layer's KV cache when all prompts that are answered at once are at their longest."""
        return layer.cache_bytes * math.prod(self.cache_shape)

    def spilled(self, layer: LayerProfile) -> tuple[float, float]:
        """Return the bytes that a layer spills for a micro-batch, and the share of recomputing that this leaves."""
        linears = [matrix for matrix in layer.matrices if matrix.is_frozen and matrix.outputs]
        if not (self.is_packed and self.tokens and layer.work and linears[:-1]):
            return 0.0, 1.0
        tokens = self.microbatch_tokens
        spared = 2 * tokens * sum(matrix.entries for matrix in linears)
        return 4 * tokens * sum(matrix.outputs for matrix in linears[:-1]), max(0.0, 1 - spared / layer.work)

    @property
    def trained_count(self) -> int:
        return sum({name: layer.parameters[name] for layer in self.layers for name in layer.trainable}.values())

    @property
    def parameter_count(self) -> int:
        return self.parameters_in([layer.name for layer in self.layers])

    def parameters_in(self, names: Iterable[str]) -> int:
        """Count the parameters of these layers. A tied parameter counts once."""
        wanted = set(names)
        held = (layer.parameters.items() for layer in self.layers if layer.name in wanted)
        return sum(dict(itertools.chain.from_iterable(held)).values())


@dataclass(frozen=True)
class MachineCosts:
    """How fast the workers and their links are. `times` has a row for each worker, or one for all."""

    times: list[list[Times]]
    memory: list[float] = field(default_factory=list)  # bytes for each worker; empty if unknown
    links: dict[tuple[int, int], LinkSpeed] = field(default_factory=dict)  # lower rank first
    disks: list[float] = field(default_factory=list)  # the bytes a second that each worker can read; empty if unknown
    host_memory: dict[int, float] = field(default_factory=dict)  # that a GPU's worker may fill with streamed weights

    def times_on(self, worker: int) -> list[Times]:
        return self.times[worker % len(self.times)]

    def link(self, one: int, other: int) -> LinkSpeed:
        return self.links.get((min(one, other), max(one, other)), LinkSpeed())


# What a pass over memory costs, in floating-point operations of a matrix product.
FLOPS_PER_ELEMENT = 20
_UPDATE_FLOPS_PER_PARAMETER = 60


def estimated_times(profile: ModelProfile, flops_per_second: float = 1.0) -> list[Times]:
    times = []
    for layer in profile.layers:
        trained = sum(layer.parameters[name] for name in layer.trainable)
        # A layer that could not run is taken to use each parameter once a sample.
        seconds = (layer.work or 2 * sum(layer.parameters.values()) * profile.microbatch_sizes[0]) / flops_per_second
        # Weight gradients are found only for the share that is trained, which is small with an adapter.
        share = trained / sum(layer.parameters.values()) if trained else 0.0
        update = trained * _UPDATE_FLOPS_PER_PARAMETER / flops_per_second
        times.append(Times(seconds, seconds * (layer.passes > 1 or trained > 0), seconds * share, update))
    return times


def with_conversion(
    times: Sequence[Times], profile: ModelProfile, seconds_an_entry: Mapping[str, float], recomputes: bool
) -> list[Times]:
    """Add the time of upcasting or dequantizing frozen weights, which each pass takes however few its rows are."""
    longer = []
    for cost, layer in zip(times, profile.layers, strict=True):
        multiplied = [matrix for matrix in layer.matrices if not matrix.is_lookup]
        seconds = sum(matrix.entries * seconds_an_entry.get(matrix.form or "", 0.0) for matrix in multiplied)
        longer.append(cost + Times(seconds, seconds * (1 + recomputes) if cost.backward else 0.0))
    return longer
