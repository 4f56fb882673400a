"""Makes the frozen weights that the plan streams, from the stored tensors, without holding a whole one if it can."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from stagewise.kernels.formats import Matrix, compact
from stagewise.kernels.frozen_weight import FrozenWeight, dequantized
from stagewise.model.builder import CPU
from stagewise.offload.pieces import cut, row_ranges
from stagewise.offload.store import open_weight
from stagewise.offload.streamed import Streamed
from stagewise.offload.window import Window
from stagewise.planning.plan import Streaming
from stagewise.storage.weights import PART_SEPARATOR
from stagewise.training.checkpoint.tensor_store import TensorStore, dtype_of


class StreamedWeights:
    """One worker's streamed weights, and the window through which they pass."""

    def __init__(self, streaming: Streaming, tensors: TensorStore) -> None:
        self.names = set(streaming.weights)
        self.window = Window(streaming)
        self._tensors = tensors

    def open(self, name: str, form: str, device: torch.device, whole: Callable[[], Tensor]) -> tuple[Matrix, str]:
        """Return the weight with this stored name, and its fingerprint. `whole` gives it if no file has it as it is."""
        tensors, digest = self._tensors, hashlib.sha256()
        parts = {key: stored for key, stored in tensors.stored.items() if key.partition(PART_SEPARATOR)[0] == name}
        as_it_is = parts.get(name) if len(parts) == 1 else None

        def converted(values: Tensor) -> Matrix:
            add_to_fingerprint(digest, values)
            tensors.show_progress()
            return compact(values, form, CPU)

        def matrices() -> Iterator[Matrix]:
            if as_it_is:
                rows = torch.Size(as_it_is.shape[:-1]).numel()
                return (converted(tensors.read_rows(name, *ends)) for ends in row_ranges(rows, as_it_is.size))
            if isinstance(value := whole(), FrozenWeight) and form == "stored":  # it keeps its published codes
                return (_noted(piece, value.dtype, digest) for piece in cut(value.matrix))
            flat = dequantized(value).detach().reshape(-1, value.shape[-1])
            return (converted(flat[start:stop]) for start, stop in row_ranges(len(flat), flat.nbytes))

        is_lasting = parts and all(stored.stamp for stored in parts.values())
        key = (name, form, [(stored.stamp, stored.start) for stored in parts.values()]) if is_lasting else None
        place = None
        if key and as_it_is and tensors.is_local and not as_it_is.start % dtype_of(as_it_is).itemsize:
            is_unchanged = form == "stored" or (form == "bf16" and dtype_of(as_it_is) is torch.bfloat16)
            place = (as_it_is.file, as_it_is.start) if is_unchanged else None
        pieces, file, fingerprint = open_weight(key, matrices, lambda: digest.hexdigest()[:16], place)
        tensors.show_progress()
        return Streamed(pieces, file, device, self.window), fingerprint

    def arrange(self, layers: Iterable[nn.Module]) -> None:
        """Tell the window in which order the weights are needed. An embedding reads only its rows, by itself."""
        for layer in layers:
            held = (
                weight.matrix
                for module in layer.modules()
                for weight in module.parameters(recurse=False)
                if isinstance(weight, FrozenWeight) and not isinstance(module, nn.Embedding)
            )
            if sources := [source for matrix in held if isinstance(matrix, Streamed) for source in matrix.sources]:
                self.window.add_layer(list(dict.fromkeys(sources)))


def _noted(piece: Matrix, dtype: torch.dtype, digest: "hashlib._Hash") -> Matrix:
    add_to_fingerprint(digest, piece.rows(0, piece.shape[0], dtype))
    return piece


def add_to_fingerprint(digest: "hashlib._Hash", values: Tensor) -> None:
    """Hash the values as float32, so that upcasting a 16-bit weight keeps its fingerprint."""
    flat = values.detach().reshape(-1)
    for start in range(0, len(flat), 1 << 18):
        digest.update(flat[start : start + (1 << 18)].cpu().float().numpy().data)
