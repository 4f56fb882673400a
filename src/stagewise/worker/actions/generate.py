"""action=generate: answers the prompts, and writes generations.jsonl in their order."""

import itertools
import json
import time

from stagewise.data.prompts import Prompts
from stagewise.errors import counted, shown_path
from stagewise.generation.generator import Answer
from stagewise.generation.sampling import Settings, settings_for
from stagewise.messages.control import Stopped
from stagewise.messages.protocol import Note, Outcome, Progress, Streamed
from stagewise.storage.outputs import whole_answers
from stagewise.storage.run_directory import GENERATIONS
from stagewise.training.context import ActionContext
from stagewise.training.same_data import check_after_restart

_REPORT_SECONDS = 5.0


def run(context: ActionContext) -> Outcome:
    spec, source = context.engine.spec, context.datasets.processor
    check_after_restart(spec, context.datasets, context.order.facts)
    prompts: Prompts = context.datasets.main.dataset
    if source:
        settings = settings_for(spec.generate, source, prompts.has_template)
    else:
        asked = spec.generate
        settings = Settings(asked.max_new_tokens, asked.temperature, asked.top_p, [], context.order.facts["length"])
    send, path = context.control.send, context.run_dir / GENERATIONS
    finished: dict[int, Answer] = {}
    first, end = whole_answers(context.run_dir)  # what was written before a restart or a resume
    waiting = itertools.starmap(Answer, itertools.islice(enumerate(prompts.all()), first, None))
    at_once = min(prompts.count - first, spec.data.batch_size)
    written, tokens, shown = first, 0, 0
    began = reported = time.perf_counter()
    with path.open("a", encoding="utf-8", buffering=1) as file:
        file.truncate(end)
        for answer in context.engine.generator.stream(waiting, settings, ["generate"], at_once):
            if prompts.count == 1:
                text = prompts.decode(answer.content)
                text = f"{text}\n" if answer.finish_reason else text.rstrip("\ufffd")  # half a character must wait
                send(Streamed(text[shown:]))
                shown = max(shown, len(text))
            finished |= {answer.number: answer} if answer.finish_reason else {}
            while done := finished.pop(written, None):
                line = {"prompt": done.prompt.given, "text": prompts.decode(done.content)}
                file.write(json.dumps(line, ensure_ascii=False, default=str) + "\n")
                written, tokens = written + 1, tokens + len(done.content)
            if time.perf_counter() - reported > _REPORT_SECONDS:
                reported = time.perf_counter()
                send(Note(f"{written:,} of {prompts.count:,} prompts") if prompts.count > 1 and written else Progress())
            if context.control.stop_requested and written < prompts.count:
                raise Stopped
    rate = tokens / (time.perf_counter() - began)
    amount = f"{counted(tokens, 'token')} for {counted(written - first, 'prompt')}"
    send(Note(f"Wrote {amount} to {shown_path(path)}, at {rate:,.1f} tokens/s."))
    return Outcome()
