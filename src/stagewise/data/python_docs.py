"""Python's reference manual as a next-byte task."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

from stagewise.errors import StagewiseError

_PASSAGE_BYTES = 2048
_HELD_OUT_EVERY = 20


class ByteWindows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive windows of a text. The target is the input, one byte later."""

    def __init__(self, text: bytes, length: int) -> None:
        self._bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self._length = length
        self.facts = {"vocabulary": 256, "outputs": 256, "length": length}

    def __len__(self) -> int:
        return (len(self._bytes) - 1) // self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self._length
        window = self._bytes[start : start + self._length + 1].long()
        return window[:-1], window[1:]


def python_docs(split: str = "train", length: int = 64) -> ByteWindows:
    from pydoc_data.topics import topics

    if split not in ("train", "val"):
        raise StagewiseError(f"split={split} is not allowed. Give train or val.")
    if type(length) is not int or length < 1:
        raise StagewiseError(f"length={length} is not allowed. Give a whole number of 1 or more.")
    # Several topics quote one section; a repeated paragraph would leak into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs).encode()
    passages = [text[start : start + _PASSAGE_BYTES] for start in range(0, len(text), _PASSAGE_BYTES)]
    chosen = [part for number, part in enumerate(passages, 1) if (number % _HELD_OUT_EVERY == 0) == (split == "val")]
    return ByteWindows(b"".join(chosen), length)
