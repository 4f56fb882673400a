"""Worker 0's record of the tokens that each slot of the KV caches holds, from which prompts share their prefixes."""

from typing import Any

from stagewise.data.chats.conversation import shared_start
from stagewise.huggingface.kv_cache import Span
from stagewise.huggingface.rope import longrope_lengths, static_length


class CachedTokens:
    """Knows each slot's tokens, and plans the spans of a pass. The caches carry those out in the order of planning."""

    def __init__(self, config: Any) -> None:
        self._tokens: dict[int, list[int]] = {}
        self._static, self._switches = static_length(config), longrope_lengths(config)

    def prefill(self, slot: int, prompt: list[int]) -> Span:
        """Return the span that reads a prompt into the slot, after the longest prefix that any slot holds."""
        shared = {
            source: shared_start(tokens, prompt[:-1])  # the last token's logits are wanted
            for source, tokens in self._tokens.items()
            if self._static is None or max(len(tokens), len(prompt)) <= self._static
        }
        source = max(shared, key=lambda source: (shared[source], source == slot), default=slot)
        self._tokens[slot], start = list(prompt), shared.get(source, 0)
        return Span(len(prompt) - start, start, slot, source if start else slot)

    def decode(self, slot: int, token: int) -> Span:
        """Return the span that adds one token to the slot."""
        tokens = self._tokens[slot]
        tokens.append(token)
        start = 0 if len(tokens) - 1 in self._switches else len(tokens) - 1  # longrope now rotates all keys anew
        return Span(len(tokens) - start, start, slot, slot)

    def of(self, span: Span) -> list[int]:
        """Return the tokens of the span that was planned last for its slot."""
        return self._tokens[span.slot][span.start :]
