"""A worker's frozen weights: compacted as they are read, checked by fingerprint, and left out of checkpoints."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from stagewise.devices.allocator import release_freed_memory
from stagewise.errors import StagewiseError
from stagewise.huggingface.conversion import read_tensor
from stagewise.kernels.formats import Floats
from stagewise.kernels.frozen_weight import FrozenWeight, held_as
from stagewise.kernels.quantized import Published
from stagewise.model.builder import ModelBuilder
from stagewise.model.frozen.choice import candidates
from stagewise.model.shard import ModelShard
from stagewise.offload.pieces import cut
from stagewise.offload.streamed import Streamed
from stagewise.planning.plan import Streaming
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import LOSS, PART_SEPARATOR, by_tensor
from stagewise.training.checkpoint.streaming import StreamedWeights, add_to_fingerprint
from stagewise.training.checkpoint.tensor_store import TensorStore, dtype_of

_FILE_BYTES = 8 << 20  # writing takes twice that much memory


class FrozenWeights:
    """Loads and tracks the frozen weights. Its `read` replaces `TensorStore.read` while the layers are loaded."""

    def __init__(
        self,
        builder: ModelBuilder,
        tensors: TensorStore,
        expected: Mapping[str, str],
        written: Collection[str],
        trains: bool,
        streaming: Streaming,
    ) -> None:
        """`expected` has the fingerprints of the run being continued. The model changes those in `written`."""
        self._builder, self._resolved, self._tensors = builder, builder.resolved, tensors
        self._expected, self._written, self._trains = expected, written, trains
        self._lasting = {name.partition(PART_SEPARATOR)[0] for name, stored in tensors.stored.items() if stored.stamp}
        self._stored_bytes = {name: _bytes_an_entry(name, parts) for name, parts in by_tensor(tensors.stored).items()}
        self._fingerprints: dict[int, str] = {}  # this and the next are keyed by each frozen parameter's id
        self._sums: dict[int, list[float]] = {}
        self._loaded: set[str] = set()
        self._is_written = False
        self.streamed = StreamedWeights(streaming, tensors)

    def _stored(self, name: str) -> Tensor | None:
        return read_tensor(self._resolved, self._resolved.stored_name(name), self._tensors.stored, self._tensors.read)

    def read(self, name: str) -> Tensor | None:
        return None if name in self._loaded else self._stored(name)

    def compact(self, device: torch.device, holder: nn.Module, initialise: Callable[[Tensor], None]) -> None:
        """Load the module's frozen weights in compact form, holding only one at a time as it was stored."""
        for entry in candidates(self._builder, holder, self._trains):
            weight = entry.parameter
            form = entry.form(
                self._resolved.frozen_dtype, self._stored_bytes.get(self._resolved.stored_name(entry.name))
            )
            name = self._builder.canonical(entry.name)
            if type(weight) is not nn.Parameter or name in self._written:
                continue
            whole = functools.partial(self._value, entry.name, weight, initialise)
            if name in self.streamed.names:
                opened = self.streamed.open(self._resolved.stored_name(entry.name), form or "stored", device, whole)
                matrix, self._fingerprints[id(weight)] = opened
            elif form:
                matrix = held_as(value := whole(), form, device)
                if self._trains or self._expected:
                    self._fingerprints[id(weight)] = fingerprint(value)
            else:
                continue
            held = FrozenWeight(matrix, tuple(weight.shape), weight.dtype)
            # Swapping keeps the parameter's identity, so every reference to it stays valid.
            torch.utils.swap_tensors(weight, nn.Parameter(held, requires_grad=False))
        self._loaded |= {
            name for name, param in holder.named_parameters(remove_duplicate=False) if isinstance(param, FrozenWeight)
        }
        release_freed_memory()

    def _value(self, name: str, weight: Tensor, initialise: Callable[[Tensor], None]) -> Tensor:
        if (value := self._stored(name)) is None:
            initialise(weight)
        return weight.data if value is None else value

    def check(self, shard: ModelShard) -> None:
        """Fingerprint the frozen weights once all are loaded, and refuse any that is not the expected one."""
        for name, weight in self._frozen(shard):
            if id(weight) not in self._fingerprints and (self._expected or self._trains):
                self._fingerprints[id(weight)] = fingerprint(weight)
            if self._expected:
                check_fingerprint(self._resolved.stored_name(name), self._fingerprints[id(weight)], self._expected)

    def watch(self, shard: ModelShard) -> None:
        """Note the frozen weights' sums, so that one which the user's code changes is saved like a trained one."""
        self._sums = {id(weight): _sums(weight) for _, weight in self._frozen(shard) if self._trains}

    def unchanged(self, shard: ModelShard) -> dict[str, Tensor]:
        """Return the frozen weights that have not changed since `watch`, under each of their names."""
        frozen = dict(self._frozen(shard))
        self._sums = {id(param): was for param in frozen.values() if (was := self._sums.get(id(param))) == _sums(param)}
        return {name: param for name, param in frozen.items() if id(param) in self._sums}

    def fingerprints(self, unchanged: Mapping[str, Tensor]) -> dict[str, str]:
        return {self._resolved.stored_name(name): self._fingerprints[id(weight)] for name, weight in unchanged.items()}

    def to_write_once(self, unchanged: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield the frozen weights to store, in groups, once. Only an adapter run can refer to its base's files."""
        was_written, self._is_written = self._is_written, True
        lot: dict[str, Tensor] = {}
        for name, weight in () if was_written else unchanged.items():
            stored_name = self._resolved.stored_name(name)
            if not (self._resolved.adapter and stored_name in self._lasting):
                lot[stored_name] = _values_of(weight)
            if sum(values.nbytes for values in lot.values()) > _FILE_BYTES:
                yield lot
                lot = {}
        if lot:
            yield lot

    def _frozen(self, shard: ModelShard) -> Iterator[tuple[str, Tensor]]:
        adapter = self._resolved.adapter
        always_saved = (LOSS, *(f"{module}." for module in (adapter.saved if adapter else ())))
        for built in shard.layers.values():
            for name, value in built.module.state_dict(keep_vars=True).items():
                is_frozen = (
                    isinstance(value, nn.Parameter) and not value.requires_grad and value.layout == torch.strided
                )
                if is_frozen and value.is_floating_point() and not name.startswith(always_saved):
                    yield name, value


def _bytes_an_entry(name: str, entries: Mapping[str, StoredTensor]) -> int | None:
    """Return the size of a stored weight's elements. Whole numbers count only as the codes of a quantized one."""
    types = [dtype_of(stored) for stored in entries.values()]
    return min((dtype.itemsize for dtype in types if dtype.is_floating_point or name not in entries), default=None)


def check_fingerprint(name: str, found: str, expected: Mapping[str, str]) -> None:
    if expected.get(name, found) != found:
        raise StagewiseError(
            f"The frozen weight {name} is not the one that this run was trained with: its fingerprint differs. "
            "Checkpoints and adapters only name frozen weights, so give the same model.name or model.weights, "
            "unchanged, and keep the run's frozen/ if it has one. To put an adapter on another model, use "
            "adapter.weights=RUN/adapter."
        )


def _values_of(weight: Tensor) -> Tensor:
    if not isinstance(weight, FrozenWeight):
        return weight.detach()
    if isinstance(weight.matrix, Streamed) and weight.matrix.float_type:
        return weight.matrix.rows(0, weight.matrix.shape[0], weight.matrix.float_type).view(weight.shape)
    return weight.matrix.values.view(weight.shape) if isinstance(weight.matrix, Floats) else weight.materialize()


def fingerprint(values: Tensor) -> str:
    digest = hashlib.sha256()
    if isinstance(values, FrozenWeight) and isinstance(values.matrix, Published):
        for piece in cut(values.matrix):
            add_to_fingerprint(digest, piece.rows(0, piece.shape[0], values.dtype))
    else:
        add_to_fingerprint(digest, values)
    return digest.hexdigest()[:16]


def _sums(weight: Tensor) -> list[float]:
    """Return checksums, far quicker than a fingerprint. The version counter would miss a change through `.data`."""
    if isinstance(weight, FrozenWeight):
        return []
    values = weight.detach() if weight.element_size() > 1 else weight.float()
    return [values.sum().item(), torch.linalg.vector_norm(values).item(), values.flatten()[::7].sum().item()]
