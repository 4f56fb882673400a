"""Feeds `metrics=exact_match` with a generated answer for each held-out reference."""

import itertools

from stagewise.config.instantiate import instantiate
from stagewise.data.chats.conversation import END_THINK, THINK, split_reasoning
from stagewise.generation.generator import Answer
from stagewise.messages.control import Stopped
from stagewise.training.context import ActionContext

_PROMPT_END = 8  # tokens, in which a template may open the reasoning


def score_answers(context: ActionContext) -> dict[str, float]:
    """Return the metrics of generated answers. An answer is given up as soon as it has left its reference."""
    engine, held_out, control = context.engine, context.held_out, context.control
    metrics = {name: instantiate(node, f"metrics.{name}") for name, node in engine.spec.answer_metrics.items()}
    if not (metrics and (processor := context.datasets.processor)):
        return {}
    settings = held_out.settings_for_matching
    prompts = itertools.takewhile(lambda _: not control.stop_requested, held_out.with_references())
    waiting = itertools.starmap(Answer, enumerate(prompts))
    for answer in engine.generator.stream(waiting, settings, ["held out"], held_out.at_once):
        reference, text = answer.prompt.reference or "", settings.text(answer.tokens, bool(answer.finish_reason))
        prompt_end = processor.template.decode(answer.prompt.tokens[-_PROMPT_END:], with_special=True)
        is_open = prompt_end.rstrip().endswith(THINK)
        if control.stop_requested or not may_match(text, reference, is_open):
            engine.generator.cut_off(answer)
        for metric in metrics.values() if answer.finish_reason else ():
            metric.update(split_reasoning(text, is_open)[1], reference)
    if control.stop_requested:
        raise Stopped
    return {name: metric.compute() for name, metric in metrics.items()}


def may_match(text: str, reference: str, is_open: bool) -> bool:
    """Return whether an unfinished text can still become the reference, after any reasoning."""
    if END_THINK not in text and (is_open or THINK.startswith(text.lstrip()[: len(THINK)])):
        return True
    # A tokenizer may add or drop a space once it sees the next token.
    return "".join(reference.split()).startswith("".join(split_reasoning(text, is_open)[1].split()))
