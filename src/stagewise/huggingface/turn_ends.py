"""Finds the token with which a model ends its turn under a chat template."""

from collections.abc import Collection
from dataclasses import dataclass

from stagewise.data.chats.conversation import ASSISTANT, USER, shared_start
from stagewise.errors import StagewiseError
from stagewise.huggingface.control_tokens import ChatEncoder
from stagewise.huggingface.template_dialect import ANSWER, NEXT, OTHER, VALUE, Dialect


@dataclass(frozen=True)
class TurnEnd:
    """A token that ends a turn. `bridge` is the text up to it, if the template writes it only with the next turn."""

    token: str
    bridge: str | None = None

    def cut(self, answer: str) -> tuple[str, str]:
        """Return a rendered answer up to and with its end, and what the template writes after that."""
        if self.bridge is not None:
            return answer + self.bridge + self.token, ""
        start, found, rest = answer.rpartition(self.token)
        return (start + found, rest) if found else (answer.rstrip() + self.token, "")


def end_of_answers(dialect: Dialect, encoder: ChatEncoder, stops: Collection[str], eos: str | None) -> TurnEnd:
    """Return the end of a plain answer. `stops` are the tokens at which the model is published to stop."""
    answer = {"role": ASSISTANT, "content": ANSWER}
    closing = dialect.trial([answer]).rpartition(ANSWER)[2]
    between = dialect.trial([answer, {"role": USER, "content": NEXT}], True).rpartition(NEXT)[0].rpartition(ANSWER)
    # What follows only a chat's last turn does not end a turn, unless the other turns end in another way.
    find = encoder.pattern.findall
    if tokens := find(closing[: shared_start(closing, between[2])]) or find(closing):
        always_prompts = dialect.trial([answer], True) == dialect.trial([answer])
        return TurnEnd(next((token for token in tokens if token in stops), tokens[0 if always_prompts else -1]))
    if between[1] and (end := _next_role(between[2], closing, encoder)):
        return end
    if eos is None:
        raise StagewiseError(
            "the chat template ends an answer with no token, and the tokenizer has no end token, so the model could "
            "never stop. Give another template with data.template."
        )
    return TurnEnd(eos)


def end_of_calls(dialect: Dialect, encoder: ChatEncoder, stops: Collection[str], of_answers: TurnEnd) -> TurnEnd:
    """Return the end of a turn with tool calls, which in some templates has a token of its own."""
    _, shows_calls, closing = dialect.trial([dialect.example_call]).rpartition(VALUE)
    tokens = encoder.pattern.findall(closing)
    if not shows_calls or of_answers.token in tokens:
        return of_answers
    if of_answers.bridge is not None:
        answered = dialect.trial([dialect.example_call, dialect.example_result()], True)
        return _next_role(answered.rpartition(OTHER)[0].rpartition(VALUE)[2], closing, encoder) or of_answers
    ends = [token for token in tokens if token in stops] or [token for token in tokens[-1:] if token in encoder.special]
    return TurnEnd(ends[0]) if ends else of_answers


def _next_role(between: str, closing: str, encoder: ChatEncoder) -> TurnEnd | None:
    opening = between.removeprefix(closing)
    found = encoder.pattern.search(opening)
    return TurnEnd(found[0], opening[: found.start()]) if found and not opening[: found.start()].strip() else None
