"""Has a chat model answer a few held-out prompts at each evaluation, within a share of the run's time."""

import math
import time

from stagewise.generation.generator import Answer
from stagewise.messages.control import Stopped
from stagewise.messages.protocol import Note, Sampled
from stagewise.training.context import ActionContext
from stagewise.training.measuring import finite_only
from stagewise.training.stopping import between_steps

_FEWEST_TOKENS = 24  # of an answer that is cut off for time
_FREE_SECONDS = 3.0  # that samples may take in all, however short the run


class SampleBudget:
    """Shares out the time for samples. The first and last ones are never left out, and are paid off over the run."""

    def __init__(self, share: float | None) -> None:
        self._share = share
        self._spent = self._first = 0.0
        self._shortest = 0.0  # what the latest round took until its answers were long enough to be cut off

    def seconds(self, elapsed: float, progress: float) -> float | None:
        """Return the time for a round, or None if it is left out. `progress` is 0 for the first, and 1 for the last."""
        if self._share is None:
            return math.inf
        if not progress:
            return _FREE_SECONDS / 3
        left = max(_FREE_SECONDS, self._share * elapsed) - self._spent
        if progress >= 1:
            return left
        left += (1 - progress) * self._first - progress * self._shortest
        return left if left >= self._shortest else None

    def spend(self, seconds: float, shortest: float) -> None:
        self._first = self._first or seconds
        self._spent, self._shortest = self._spent + seconds, shortest


class Samples:
    """Generates the samples, and hands them to the coordinator and the callbacks."""

    def __init__(self, context: ActionContext, total_steps: int | None = None) -> None:
        self._context, self._total_steps, engine = context, total_steps, context.engine
        self._budget, self._began = SampleBudget(engine.spec.generate.samples_share), time.monotonic()
        self._taken: int | None = None
        self._left_out: int | None = None  # the latest step whose evaluation got no samples
        # A token takes a good part of a step if it reads all weights from the disk, or else all of the text again.
        steps_a_token = 10 if engine.plan.streams else 0 if engine.model.packed else 2
        affordable = total_steps // steps_a_token if total_steps and steps_a_token else _FEWEST_TOKENS
        self._fewest_tokens = min(_FEWEST_TOKENS, affordable)

    def take(self, step: int, is_last: bool = False) -> None:
        """Answer the prompts, unless earlier samples have used up the time."""
        context, start = self._context, self._context.state.step
        if step == self._taken or not context.held_out.samples:
            return
        remaining = max(1, self._total_steps - start) if self._total_steps else step - start + 1
        progress = 1.0 if is_last else (step - start) / remaining
        if (seconds := self._budget.seconds(time.monotonic() - self._began, progress)) is not None:
            self._report(step, self._answers(seconds))
            self._taken = step
            return
        if self._left_out is None:
            share = f"{context.engine.spec.generate.samples_share:.0%} of the time"
            context.control.send(
                Note(f"Some evaluations get no samples, so that those take {share} (generate.samples_share).")
            )
        self._left_out = step

    def finish(self, step: int) -> None:
        """Make up for the last evaluation's samples, if they were left out before the run was known to end."""
        if self._left_out == step:
            self.take(step, is_last=True)

    def _answers(self, seconds: float) -> list[Answer]:
        engine, held_out, control = self._context.engine, self._context.held_out, self._context.control
        answers = [Answer(number, prompt) for number, prompt in enumerate(held_out.samples)]
        began, shortest = time.monotonic(), 0.0
        try:
            with engine.evaluating():
                at_once = min(len(answers), held_out.at_once)
                for answer in engine.generator.stream(answers, held_out.settings, ["held out"], at_once):
                    taken = time.monotonic() - began
                    shortest = taken if len(answer.tokens) <= max(1, self._fewest_tokens) else shortest
                    if control.stop_requested or (taken > seconds and len(answer.tokens) >= self._fewest_tokens):
                        engine.generator.cut_off(answer)
        except Stopped as why:
            advice = "\nThat was while answering held-out prompts. To go without, add generate.samples=0."
            raise Stopped(str(why) and f"{why}{advice}", why.culprit) from None
        if control.stop_requested:
            raise Stopped
        self._budget.spend(time.monotonic() - began, shortest)
        return answers

    def _report(self, step: int, answers: list[Answer]) -> None:
        context = self._context
        texts = [context.held_out.settings.text(answer.tokens) for answer in answers]
        prompts, tokens = [answer.prompt for answer in answers], [answer.tokens for answer in answers]
        with between_steps():
            scores = context.objective.score_samples(prompts, texts, tokens)
            samples = [
                {
                    "step": step,
                    "prompt": answer.prompt.given,
                    "text": text,
                    "reference": answer.prompt.reference,
                    "finish_reason": answer.finish_reason,
                    **finite_only(numbers, context.control),
                }
                for answer, text, numbers in zip(answers, texts, scores, strict=True)
            ]
            context.control.send(Sampled(samples))
            context.callbacks.samples(samples)
