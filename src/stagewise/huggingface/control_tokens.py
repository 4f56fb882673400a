"""Encodes a rendered chat so that only the template's own control tokens count as such.

A control token that a message spells is broken with a mark before rendering. The mark goes again before encoding, and
the spelling is then encoded as any other text, in one piece with its neighbours.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stagewise.common.extras import library

_MARK = str(10**19 + secrets.randbelow(10**19))  # digits pass through a template's filters unchanged
_SPARE_TOKENS = 64  # cutting a text changes its tokens only near the cut
_CHARACTERS_A_TOKEN = 8


def escaper(tokens: Iterable[str]) -> Callable[[Any], Any]:
    """Return a function that breaks these tokens wherever a text, a list or an object spells them."""
    by_start = itertools.groupby(sorted(token for token in tokens if len(token) > 1), key=lambda token: token[0])
    starts = [f"{re.escape(start)}(?={'|'.join(re.escape(own[1:]) for own in group)})" for start, group in by_start]
    pattern = re.compile("|".join(starts) or "(?!)")

    def escape(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(escape, value))
        return pattern.sub(rf"\g<0>{_MARK}", value) if isinstance(value, str) else value

    return escape


def first_tokens(encode: Callable[[str], list[int]], text: str, most: int) -> list[int]:
    """Return up to `most` + 1 tokens. Encoding takes some 200 bytes a character, so only a start is encoded."""
    size = _CHARACTERS_A_TOKEN * (most + _SPARE_TOKENS)
    while len(tokens := encode(text[:size])) <= most + _SPARE_TOKENS and size < len(text):
        size *= 2
    return tokens[: most + 1]


class ChatEncoder:
    """Encodes what a template has rendered. `added` has the tokens that the tokenizer finds by their spelling."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._all_added: dict[int, Any] = tokenizer.added_tokens_decoder
        self.added = {token.content: number for number, token in self._all_added.items() if token.content.strip()}
        special = {token.content for token in self._all_added.values() if token.special}
        self.special = (special | set(tokenizer.all_special_tokens)) & self.added.keys()
        self._known: tuple[str, list[int], int | None] = "", [], None  # see `_encode`

    @functools.cached_property
    def _dividers(self) -> dict[int, str]:
        """Return the added tokens that are found in any context, so that what follows one is encoded by itself."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return {}
        return {
            number: token.content
            for number, token in self._all_added.items()
            if token.special and not (token.normalized or token.single_word or number == self._tokenizer.unk_token_id)
        }

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        """Return a pattern that finds added tokens, and keeps them when it splits a text."""
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.added, key=len, reverse=True))) or '(?!)'})")

    def encode(self, text: str, most: int) -> list[int]:
        return first_tokens(self._encode, text, most)

    def encode_after(self, start: str, tokens: list[int], text: str, most: int) -> list[int]:
        """Return `tokens`, which are those of `start`, with those of `text`. No token reaches across the join."""
        if len(tokens) > most:
            return tokens
        # At the start of a text, some tokenizers add a space. So if the two merge, `text` follows something else.
        for before in (start, "\n", "0", "=", ""):
            known = tokens if before is start else self._encode(before)
            if (joined := self.encode(before + text, most + len(known)))[: len(known)] == known:
                break
        return (tokens + joined[len(known) :])[: most + 1]

    def _encode(self, text: str) -> list[int]:
        """Encode the text. Each turn repeats the text before, whose tokens are kept up to its last divider."""
        start, known, divider = self._known
        rest = self._encode_anew(text[len(start) :]) if start and text.startswith(start) else []
        tokens = known + rest if rest[:1] == [divider] else self._encode_anew(text)
        if last := next((n for n in reversed(range(len(tokens))) if tokens[n] in self._dividers), 0):
            self._known = text.rpartition(self._dividers[tokens[last]])[0], tokens[:last], tokens[last]
        return tokens

    def _encode_anew(self, text: str) -> list[int]:
        if _MARK not in text:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        pieces = [piece.replace(_MARK, "") for piece in self.pattern.split(text)]
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
            return [own for n, piece in enumerate(pieces) for own in encode(piece, split_special_tokens=not n % 2)]
        twin, originals = self._twin
        pieces[1::2] = [_alias(self.added[piece]) for piece in pieces[1::2]]
        found = twin.encode("".join(pieces), add_special_tokens=False).ids
        return [own for token in found for own in ([originals[token]] if token in originals else self._as_text(token))]

    def _as_text(self, token: int) -> list[int]:
        """Spell out a control token that the tokenizer's vocabulary also has as a word."""
        if token not in self._all_added or token == self._tokenizer.unk_token_id:
            return [token]
        model = self._tokenizer.backend_tokenizer.model
        return [piece.id for letter in self._all_added[token].content for piece in model.tokenize(letter)]

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        """Return a tokenizer that knows the added tokens only by aliases, and the numbers that those stand for."""
        tokenizers, backend = library("tokenizers"), self._tokenizer.backend_tokenizer
        twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = {
            number: tokenizers.AddedToken(_alias(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in self.added
            else token
            for number, token in self._all_added.items()
        }
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): number for number, token in tokens.items()}


def _alias(token: int) -> str:
    return f"<{_MARK}:{token}>"
