"""action=generate: answers the prompts, and writes generations.jsonl in their order."""

import itertools
import time

from stagewise.data.prompts import Prompts
from stagewise.errors import counted, shown_path
from stagewise.generation.generator import Answer
from stagewise.generation.output import TextStream, line_of
from stagewise.messages.control import Stopped
from stagewise.messages.protocol import Note, Outcome
from stagewise.storage.outputs import whole_answers
from stagewise.storage.run_directory import GENERATIONS
from stagewise.training.context import ActionContext
from stagewise.training.same_data import check_after_restart

_REPORT_SECONDS = 5.0


def run(context: ActionContext) -> Outcome:
    spec, send, path = context.engine.spec, context.control.send, context.run_dir / GENERATIONS
    check_after_restart(spec, context.datasets, context.order.facts)
    prompts: Prompts = context.datasets.main.dataset
    settings = context.datasets.generation_settings(context.order.facts)
    for note in settings.notes:
        send(Note(note))
    first, end = whole_answers(context.run_dir)  # what was written before a restart or a resume
    waiting = itertools.starmap(Answer, itertools.islice(enumerate(prompts.all()), first, None))
    at_once = min(prompts.count - first, spec.data.batch_size)
    stream, finished = TextStream(settings, context.control), dict[int, Answer]()
    written, tokens = first, 0
    began = reported = time.perf_counter()
    with path.open("a", encoding="utf-8", buffering=1) as file:
        file.truncate(end)
        for answer in context.engine.generator.stream(waiting, settings, ["generate"], at_once):
            if prompts.count == 1:
                stream.show(answer)
            if answer.finish_reason:
                finished[answer.number] = answer
            while done := finished.pop(written, None):
                file.write(line_of(done, settings))
                written, tokens = written + 1, tokens + len(done.tokens)
            if 0 < written < prompts.count and time.perf_counter() - reported > _REPORT_SECONDS:
                reported = time.perf_counter()
                send(Note(f"{written:,} of {prompts.count:,} prompts"))
            if context.control.stop_requested and written < prompts.count:
                raise Stopped
    rate = tokens / (time.perf_counter() - began)
    amount = f"{counted(tokens, 'token')} for {counted(written - first, 'prompt')}"
    send(Note(f"Wrote {amount} to {shown_path(path)}, at {rate:,.1f} tokens/s."))
    return Outcome()
