"""An objective that generates before each batch, and writes down the answers' tokens."""

import json

from torch.nn import functional

from stagewise.data.prompts import Prompt
from stagewise.generation.settings import Settings
from stagewise.training.objective import Objective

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
