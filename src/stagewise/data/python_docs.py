"""Python's reference manual as a next-byte task."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from stagewise.errors import StagewiseError

_PASSAGE_BYTES = 2048
_HELD_OUT_EVERY = 20


class ByteWindows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive windows of a text. The target is the input, one byte later, or one of the processor's tokens."""

    def __init__(self, text: bytes, length: int, processor: Any = None) -> None:
        self._length = length
        if processor:
            self._ids = torch.tensor(processor.tokenize(text.decode(errors="ignore")))  # passages may split a letter
            self.facts = {"length": length}
        else:
            self._ids = torch.frombuffer(bytearray(text), dtype=torch.uint8)
            self.facts = {"vocabulary": 256, "outputs": 256, "length": length}

    def __len__(self) -> int:
        return (len(self._ids) - 1) // self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self._length
        window = self._ids[start : start + self._length + 1].long()
        return window[:-1], window[1:]


def python_docs(split: str = "train", length: int = 64, processor: Any = None) -> ByteWindows:
    from pydoc_data.topics import topics

    if split not in ("train", "val"):
        raise StagewiseError(f"split={split} is not allowed. Give train or val.")
    if type(length) is not int or length < 1:
        raise StagewiseError(f"length={length} is not allowed. Give a whole number of 1 or more.")
    if processor and processor.task != "causal_lm":
        raise StagewiseError(
            f"The model does not fit the data: it is for {processor.task}, but data=python_docs is for a causal "
            "language model. Choose data=csv for classes of text, or data=image_folder for classes of images."
        )
    # Several topics quote one section; a repeated paragraph would leak into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs).encode()
    passages = [text[start : start + _PASSAGE_BYTES] for start in range(0, len(text), _PASSAGE_BYTES)]
    chosen = [part for number, part in enumerate(passages, 1) if (number % _HELD_OUT_EVERY == 0) == (split == "val")]
    return ByteWindows(b"".join(chosen), length, processor)
