"""What the file formats ask of a pretrained model's tokenizer or image processor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from stagewise.data.chats.conversation import Chat
from stagewise.errors import StagewiseError

_TASKS = {
    "causal_lm": ("predicts the next token", "text"),
    "text_classification": ("classifies texts", "csv"),
    "seq2seq_lm": ("turns texts into texts", "csv"),
    "audio_classification": ("classifies sounds", "YOUR_OWN"),
    "image_classification": ("classifies images", "image_folder"),
}


class Turns(Protocol):
    """A chat as text, by the numbers of its messages: see huggingface/turns.py."""

    def prompt(self, number: int) -> str: ...

    def answer(self, number: int, prompt: str) -> tuple[str, str]: ...

    def whole(self, number: int) -> str: ...

    def before_next_turn(self, number: int) -> str: ...


class Template(Protocol):
    """Turns chats into tokens and back: see huggingface/chat_template.py."""

    identity: str
    is_plain: bool
    text: str

    @property
    def end_token(self) -> int | None: ...

    @property
    def end_tokens(self) -> tuple[int, ...]: ...

    def changed(self, text: str | None, settings: Mapping[str, Any] | None) -> "Template": ...

    def shows(self, role: str, key: str, value: Any) -> bool: ...

    def turns(self, chat: Chat, counts: Counter[str] | None = None) -> Turns: ...

    def encode(self, text: str, most: int) -> list[int]: ...

    def encode_after(self, start: str, tokens: list[int], text: str, most: int) -> list[int]: ...

    def text_tokens(self, text: str, is_whole: bool, most: int) -> list[int]: ...

    def decode(self, tokens: Sequence[int], with_special: bool) -> str: ...


class Processor(Protocol):
    """Turns texts or images into a pretrained model's input. Datasets get it as their argument `processor`."""

    only_plans: bool

    @property
    def identity(self) -> str: ...

    @property
    def template(self) -> Template: ...

    @property
    def task(self) -> str: ...

    @property
    def max_length(self) -> int: ...

    def tokenize(self, text: str) -> list[int]: ...

    def encode_texts(self, texts: list[str]) -> dict[str, Tensor]: ...

    def encode_targets(self, texts: list[str]) -> Tensor: ...

    def encode_images(self, images: list[Any]) -> dict[str, Tensor]: ...


def require_task(processor: Processor | None, task: str, option: str | None = None) -> None:
    """Refuse a model for another task. `option` names the `data=` option, if it is not the task's usual one."""
    if processor is not None and processor.task != task:
        (does, fitting), (needed, usual) = _TASKS[processor.task], _TASKS[task]
        raise StagewiseError(
            f"The model does not fit the data: it {does} ({processor.task}), but data={option or usual} is for "
            f"a model that {needed} ({task}). Use data={fitting}, or another model."
        )
