"""Objectives that generate before each batch, and write down what they see."""

import json
import os
import signal
from pathlib import Path

from torch.nn import functional

from stagewise.data.prompts import Prompt
from stagewise.generation.generator import Answer
from stagewise.generation.settings import Settings
from stagewise.llm.packed_chats import PackedChats
from stagewise.training.objective import Objective

from support.runs import wait_until

PROMPTS = [[4, 10, 11, 2, 5], [4, 12, 2, 5], [4, 13, 14, 15, 2, 5]]


class Generating(Objective):
    def __init__(self, file):
        self._file = file

    def prepare(self, batch, forward):
        settings = Settings(6, 0.0, 1.0, [2], 64, {})
        answers = self.generator.generate([Prompt(None, tokens) for tokens in PROMPTS], settings, ["test"])
        with open(self._file, "a") as file:
            print(json.dumps([answer.tokens for answer in answers]), file=file)
        return self.divide(batch)

    def __call__(self, output, target):
        return functional.cross_entropy(output.flatten(0, 1), target.flatten())

    def denominator(self, target):
        return int((target >= 0).sum())


class Signalled(PackedChats):
    """Step 1 writes down how many answers were under way at most. In step 2, a signal comes with the first token."""

    takes_packed = True

    def __init__(self, file):
        self._file = file

    def begin(self, control, forward):
        self._control = control

    def _signal(self, tokens):
        assert len(tokens) == 1
        if not self._control.stop_requested:
            os.kill(os.getpid(), signal.SIGUSR1)
            wait_until(lambda: self._control.stop_requested)
        return ""

    def prepare(self, batch, forward):
        prompts = [Prompt(None, tokens) for tokens in PROMPTS * 2]
        if self.step == 2:
            self.generator.generate(prompts, Settings(6, 0.0, 1.0, [], 64, {}, stop=["x"], decode=self._signal), [], 3)
        answers = [Answer(number, prompt) for number, prompt in enumerate(prompts)]
        stream = self.generator.stream(answers, Settings(6, 0.0, 1.0, [], 64, {}), [], at_once=3)
        counts = [sum(bool(answer.began and not answer.finish_reason) for answer in answers) for _ in stream]
        Path(self._file).write_text(str(max(counts)))
        return self.divide(batch)
