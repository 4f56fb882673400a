"""`data.columns` and `data.ignore_columns`, and the refusal of a key whose content would otherwise be lost."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from stagewise.config.typed import convert
from stagewise.data.chats.values import is_empty, present, short
from stagewise.errors import StagewiseError, listing, suggest

_OF_ROWS = (
    *("messages", "conversations", "system", "tools", "documents", "chat_template_kwargs", "label", "weight"),
    *("instruction", "input", "context", "history", "output", "response"),
    *("prompt", "completion", "chosen", "rejected", "text", "reasoning_content"),
)
_OF_MESSAGES = ("role", "content", "reasoning_content", "tool_calls", "weight")
# A key that ends in one of these words describes its row, and is no part of the conversation.
_DESCRIBES = re.compile(
    r"ids?|u?uid|guid|idx|index|key|hash|md5|sha\d*|row|number|no|seed|name|version|"
    r"sources?|origin|dataset|subset|split|url|link|file|filename|path|licen[cs]e|model|generator|author|annotator|"
    r"(sub)?categor(y|ies)|topics?|subject|domain|task|type|kind|tags?|lang|language|locale|difficulty|level|"
    r"date|datetime|time|timestamp|created|updated|at|tokens|length|len|count|turns?|unnamed"
)
# These end in such a word too, but are a label, or stand for a picture or a sound.
_IS_CONTENT = re.compile(
    r".*\blabel\b.*|.*\b(answer|correct|gold)\b.* (key|idx|index|number|no)|"
    r".*\b(image|img|picture|photo|audio|video)s? (file )?(url|link|file|filename|path|name)"
)
_PROSE_WORDS, _INSTRUCTION_WORDS = 40, 3
_WORD_ENDS = re.compile(r" |[\u0e00-\u0e7f]{4}|[\u3040-\u9fff]{2}")  # Thai, Japanese and Chinese have no spaces


class Columns:
    """Gives the keys of a row or a message our names.

    `template_shows` says whether a key's value, in a message of some role, changes what the template renders.
    """

    def __init__(
        self,
        columns: object = None,
        ignored: object = None,
        template_shows: Callable[[str, str, Any], bool] = lambda *_: False,
    ) -> None:
        self.renamed: dict[str, str] = convert(dict[str, str] | None, columns, "data.columns") or {}
        self.ignored: tuple[str, ...] = convert(tuple[str, ...] | None, ignored, "data.ignore_columns") or ()
        self.template_shows, self.seen = template_shows, set[str]()
        known = dict.fromkeys((*_OF_ROWS, *_OF_MESSAGES))
        for ours, theirs in self.renamed.items():
            if ours not in known:
                advice = f"Write {{{theirs}: {ours}}}." if theirs in known else suggest(ours, known)
                raise StagewiseError(
                    f"data.columns has {{{ours}: {theirs}}}, but the first name must be one of stagewise's, and the "
                    f"second the file's. {advice}"
                )

    def of_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return self._renamed(row, _OF_ROWS)

    def of_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        return self._renamed(message, _OF_MESSAGES)

    def _renamed(self, values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        values = present(values)
        moved = {ours: theirs for ours, theirs in self.renamed.items() if ours in names and theirs in values}
        kept = {key: value for key, value in values.items() if key not in (*self.ignored, *moved.values())}
        for ours, theirs in moved.items():
            if not is_empty(kept.get(ours)):
                raise StagewiseError(
                    f"data.columns reads `{theirs}` as `{ours}`, but there is a `{ours}` too. To leave that out, "
                    f"add {self.ignoring(ours)}."
                )
        self.seen.update(moved)
        return kept | {ours: values[theirs] for ours, theirs in moved.items()}

    def refuse_unused(self, seen: Collection[str], trained: Mapping[str, str], source: str) -> None:
        """Refuse a name that no row has, unless the model was `trained` with it, on a file that may have differed."""
        for ours, theirs in self.renamed.items():
            if ours not in seen and trained.get(ours) != theirs:
                raise StagewiseError(f"data.columns has {{{ours}: {theirs}}}, but no row of {source} has `{theirs}`.")

    def ignoring(self, *keys: str) -> str:
        """Return the override that leaves out these keys too, quoted for a shell."""
        return "'data.ignore_columns=[" + ",".join(map(_typed, (*self.ignored, *keys))) + "]'"

    def refuse_unread(self, left: Mapping[str, Any], owner: str, ours: str, advice: str = "") -> None:
        """Refuse the keys that nothing has read, unless they are empty or only describe the row.

        `ours` is a name under which such a key would be read.
        """
        if unread := [key for key, value in left.items() if not (is_empty(value) or _describes(key, value))]:
            found = listing((f"`{key}` ({short(left[key])})" for key in unread), most=6)
            names = self.renamed | {ours: unread[0]}
            raise StagewiseError(
                f"{owner} has {found}, which would not be read. If it is content, say what it is with data.columns, "
                f"as 'data.columns={{{', '.join(f'{name}: {_typed(key)}' for name, key in names.items())}}}'. If not, "
                f"add {self.ignoring(*unread)}.{advice}"
            )


def _typed(key: str) -> str:
    return key if re.fullmatch(r"[\w.-]+", key, re.ASCII) else f'"{key}"'


def _describes(key: str, value: Any) -> bool:
    if (words := _words(key))[0] in ("meta", "metadata") or words[-1] in ("meta", "metadata"):
        return True
    if not _DESCRIBES.fullmatch(words[-1]) or _IS_CONTENT.fullmatch(" ".join(words)):
        return False
    # An article may stand under `source`, and an instruction under `task`.
    return not _is_prose(value, _INSTRUCTION_WORDS if words[-1] in ("task", "turn", "turns") else _PROSE_WORDS)


def _is_prose(value: Any, most_words: int) -> bool:
    if isinstance(value, list | dict):
        return any(_is_prose(item, most_words) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and len(_WORD_ENDS.findall(value)) > most_words


@functools.lru_cache(1024)
def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+", key)] or [""]
