"""action=chat: answers each turn of the conversation that the coordinator holds, and keeps the cache between turns."""

from stagewise.errors import StagewiseError
from stagewise.generation.generator import Answer
from stagewise.generation.output import TextStream, line_of
from stagewise.generation.settings import Settings
from stagewise.messages.protocol import Answered, Note, Outcome, Turn
from stagewise.storage.run_directory import GENERATIONS
from stagewise.training.context import ActionContext


def run(context: ActionContext) -> Outcome:
    control, settings = context.control, context.datasets.generation_settings(context.order.facts)
    for note in settings.notes:
        control.send(Note(note))
    control.send(Answered())
    while isinstance(order := control.orders.get(), Turn) and order.messages:
        control.stop_requested = False  # a Ctrl-C may have come just as the last answer ended
        control.send(_answer(context, settings, order))
    if not isinstance(order, Turn):  # the run has failed elsewhere, and the worker's own loop will see to that
        control.orders.put(order)
    return Outcome()


def _answer(context: ActionContext, settings: Settings, turn: Turn) -> Answered:
    try:
        answer = Answer(turn.number, context.datasets.main.dataset.of_messages(turn.messages))
    except StagewiseError as error:
        return Answered(refusal=f"The conversation cannot be read: {error}")
    stream = TextStream(settings, context.control)
    for _ in context.engine.generator.stream([answer], settings, ["chat"], at_once=1, keeps_cache=True):
        if context.control.stop_requested and not answer.finish_reason:
            answer.finish_reason = "interrupted"
        stream.show(answer)
        if answer.finish_reason == "interrupted":
            break
    counts = {"prompt_tokens": len(answer.prompt.tokens), "cached_tokens": answer.cached_tokens}
    with (context.run_dir / GENERATIONS).open("a", encoding="utf-8") as file:
        file.write(line_of(answer, settings, **counts))
    return Answered(settings.text(answer.tokens))
