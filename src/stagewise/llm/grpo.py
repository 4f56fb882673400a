"""`objective=grpo`: group relative policy optimization, as TRL defines it, with one update for each set of answers."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from stagewise.common.seeding import reseed
from stagewise.config.instantiate import target_of
from stagewise.config.schema import Amount, Count
from stagewise.config.typed import Bounds, convert
from stagewise.data.chats.conversation import Prompt
from stagewise.data.flat import IGNORED
from stagewise.data.loader import Batch, Loader
from stagewise.data.microbatches import Microbatches
from stagewise.data.samples import Array
from stagewise.data.tree_packing import Sequences
from stagewise.errors import StagewiseError
from stagewise.generation.generator import Answer
from stagewise.generation.settings import Settings, settings_for
from stagewise.llm.answers import AnswerObjective, Part
from stagewise.llm.rewards import Rewards, reported_names
from stagewise.messages.control import Control, Stopped
from stagewise.messages.protocol import Warn
from stagewise.training.datasets import Datasets
from stagewise.training.objective import Forward

_LEAST_DEVIATION = 1e-4


class GRPO(AnswerObjective):
    """Answers each prompt several times, and makes the answers likelier whose reward is above their group's mean."""

    rows_for = "grpo"
    left_out_of_plans = "generating and the rewards, and take every answer for a sample of full length"

    def __init__(self, rewards: Sequence[str], generations: int = 8, beta: float = 0.0, at_once: int = 32) -> None:
        super().__init__()
        self._paths = convert(tuple[str, ...], [rewards] if isinstance(rewards, str) else rewards, "rewards")
        self._generations = convert(Annotated[int, Bounds(2, 1024)], generations, "generations")
        self._beta, self._at_once = convert(Amount, beta, "beta"), convert(Count, at_once, "at_once")
        self.needs_reference = self._beta > 0
        self.higher_is_better = ("reward", *reported_names(self._paths))
        self._has_warned = False

    @property
    def temperature(self) -> float:  # type: ignore[override]
        return self.spec.generate.temperature

    def open(self, datasets: Datasets) -> list[str]:
        notes = super().open(datasets)
        if not self._paths or len(set(self._paths)) < len(self._paths):
            raise StagewiseError("objective.rewards must name each function once, as [my_rewards.is_correct].")
        trains = self.spec.action_traits.plans_for_training
        if trains and not self.temperature:
            raise StagewiseError("generate.temperature=0 would make all answers of a group the same. Raise it.")
        if trains and self._beta and not self.model.adapter:
            raise StagewiseError(
                f"objective.beta={self._beta} needs the model that training began from, which only an adapter leaves "
                "intact. Add adapter=lora, or set objective.beta=0."
            )
        if self.spec.trainer.ema:
            raise StagewiseError(
                "trainer.ema would have the averaged weights answer, and not those that learn. Drop it."
            )
        if trains and callable(getattr(target_of(self.spec.optimizer, "optimizer"), "eval", None)):
            raise StagewiseError(
                f"optimizer._target_={self.spec.optimizer['_target_']} is schedule-free, so its averaged weights would "
                "answer, and not those that learn. Choose another optimizer."
            )
        if self.spec.generate.system is not None:
            raise StagewiseError(
                "generate.system is for action=generate and action=chat. Drop it, and begin each row's `prompt` with "
                "a system message."
            )
        self._rewards, self._settings = Rewards(self._paths), self._settings_for(datasets)
        return notes

    def begin(self, control: Control, forward: Forward) -> None:
        self._control = control

    def _settings_for(self, datasets: Datasets) -> Settings:
        assert datasets.processor
        asked = self.spec.generate
        settings = settings_for(asked, datasets.processor, (datasets.fitted or {}).get("end_tokens", ()), strict=False)
        # The update is for answers that the model's own probabilities gave, so only what the user typed may bend those.
        typed = {name: value for name, value in (settings.config or {}).items() if name in asked.config}
        return dataclasses.replace(
            settings,
            config=typed,
            top_p=asked.top_p or 1.0,
            max_length=settings.max_length if "max_length" in asked.config else None,
            max_seconds=settings.max_seconds if "max_time" in asked.config else None,
        )

    def sequences(self, batch: Batch) -> Sequences:
        """Imagine a group of distinct answers of full length for each prompt."""
        prompts, settings = self._repeated(batch.target), self._settings
        rooms = [
            min(settings.most_tokens(prompt.tokens), settings.context_length - len(prompt.tokens)) for prompt in prompts
        ]
        return self._joined(prompts, [[number] * max(1, room) for number, room in enumerate(rooms)])

    def answers_at_once(self) -> int:
        return min(self._at_once, self.spec.data.batch_size * self._generations)

    def _repeated(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts for _ in range(self._generations)]

    def _joined(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> Sequences:
        """Return each prompt with its answer, of which only the answer has labels."""
        tokens, labels, unread = [], [], 0 if self._datasets.main.dataset.reads_last_token else 1
        for prompt, answer in zip(prompts, answers, strict=True):
            length = len(prompt.tokens) + len(answer) - unread
            tokens.append(torch.tensor([*prompt.tokens, *answer][:length]))
            labels.append(torch.tensor([*[IGNORED] * (len(prompt.tokens) - 1), *answer, IGNORED][:length]))
        return Sequences(tokens, labels)

    def prepare(self, batch: Batch, forward: Forward) -> Microbatches:
        prompts = self._repeated(batch.target)
        answers, figures = self._answer(prompts, ["grpo", self.step], steps_taken=self.step - 1)
        self._warn_of_unrewarded(prompts, rewards := figures["reward"])
        advantages = torch.from_numpy(_advantages(rewards.reshape(-1, self._generations)).ravel()).float()
        sequences = self._joined(prompts, [answer.tokens for answer in answers])
        self.note_for_verifying(sequences, advantages=advantages, share=1.0)
        self.figures = _means(figures)
        self.figures["equal_groups"] = float((advantages.view(-1, self._generations) == 0).all(1).float().mean())
        self.figures["tokens"] = sum(map(len, sequences.tokens))
        # An answer with no advantage has no gradient, unless the reference pulls at it. Its tokens still count.
        kept = [number for number, advantage in enumerate(advantages) if advantage or self._beta]
        share = sum(len(answers[number].tokens) for number in kept) / sum(len(answer.tokens) for answer in answers)
        tokens, labels = ([rows[number] for number in kept] for rows in sequences[:2])
        microbatches = self.lay_out(Sequences(tokens, labels))
        references = forward(microbatches, "reference") if self._beta else [None] * len(microbatches.target)
        for part, reference in zip(microbatches.target, references, strict=True):
            part |= {"advantages": advantages[kept], "share": share, "reference": reference}
        return microbatches

    def _warn_of_unrewarded(self, prompts: Sequence[Prompt], rewards: Array) -> None:
        if np.isnan(rewards).any() and not self._has_warned:
            self._has_warned, place = True, prompts[int(np.isnan(rewards).argmax())].place
            self._control.send(Warn(f"Every reward gave None for an answer to {place}. Such answers get no advantage."))

    def _answer(
        self, prompts: list[Prompt], seed_words: list[object], steps_taken: int
    ) -> tuple[list[Answer], dict[str, Any]]:
        """Return the answers, and the values of each figure that is reported."""
        answers = self.generator.generate(prompts, self._settings, seed_words, self.answers_at_once())
        tokens = [answer.tokens for answer in answers]
        reseed(self.spec.seed, *seed_words, "rewards")
        figures = self._scores(prompts, list(map(self._settings.text, tokens)), tokens, steps_taken)
        for name, values in self._rewards.logged.items():
            figures[f"logged_{name}" if f"reward_{name}" in figures else f"reward_{name}"] = values
        figures["answer_tokens"] = list(map(len, tokens))
        figures["cut_off"] = [answer.finish_reason == "length" for answer in answers]
        return answers, figures

    def _scores(
        self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]], steps_taken: int
    ) -> dict[str, Any]:
        """Return each answer's total as "reward", and each function's part of it. None has become NaN."""
        batches = self._datasets.main.batches_per_epoch or 1
        progress = {"global_step": steps_taken, "epoch": steps_taken / batches}
        each = self._rewards(prompts, texts, tokens, max_steps=self.spec.trainer.total_steps(batches), **progress)
        totals = np.where(np.isnan(each).all(1), np.nan, np.nansum(each, 1))
        return {"reward": totals} | dict(zip(reported_names(self._paths), each.T, strict=True))

    def score_samples(
        self, prompts: Sequence[Prompt], texts: Sequence[str], tokens: Sequence[list[int]]
    ) -> list[dict[str, float]]:
        rewards = self._scores(prompts, texts, tokens, self.step)["reward"]
        return [{} if np.isnan(reward) else {"reward": float(reward)} for reward in rewards]

    def evaluate(self, loader: Loader) -> dict[str, float]:
        """Answer each prompt once, always with the same seed. What GRPO minimises is the reward's negative."""
        values = defaultdict[str, list[float]](list)
        for number, batch in enumerate(loader.batches()):
            if self._control.stop_requested:
                raise Stopped
            for name, found in self._answer(batch.target, ["grpo evaluation", number], self.step)[1].items():
                values[name].extend(found)
        if "reward" not in (means := _means(values)):
            raise Stopped(
                f"every reward gave None for every answer to {loader.key}, so there is nothing to evaluate. Have one "
                "of objective.rewards give a number for those rows."
            )
        return {"loss": 0.0 - means["reward"], **means}

    def denominator(self, target: list[Part]) -> int:
        return len(target[0]["rows"])

    def terms(self, log_probs: Tensor, part: Part) -> Mapping[str, Tensor]:
        ratios = (log_probs - log_probs.detach()).exp()  # to the policy that answered: 1, but with a gradient
        terms = {"loss": -part["share"] * (part["advantages"][part["sequences"]] * ratios).mean()}
        if self._beta:
            gaps = part["reference"] - log_probs
            terms["kl"] = ((gaps.exp() - gaps - 1) * ratios).mean()
            terms["loss"] = terms["loss"] + self._beta * terms["kl"]
        return terms


def _advantages(groups: Array) -> Array:
    """Standardise each group's rewards. An answer with no reward is left out, and has no advantage."""
    rewards = np.ma.masked_invalid(groups)
    centred = rewards - rewards.mean(1, keepdims=True)
    advantages = (centred / (rewards.std(1, ddof=1, keepdims=True) + _LEAST_DEVIATION)).filled(0)
    # The mean of equal numbers may differ from them by rounding.
    return advantages * (rewards.max(1, keepdims=True) > rewards.min(1, keepdims=True)).filled(False)


def _means(figures: Mapping[str, Any]) -> dict[str, float]:
    """Average each figure over the answers that have it, and leave it out if none has."""
    return {name: float(np.nanmean(values)) for name, values in figures.items() if not np.isnan(values).all()}
