"""Tells whether two records of the same few steps differ by more than rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stagewise.training.weight_samples import FINAL, GRADIENT, INITIAL, LOSSES, Record

# Relative limits in 32 bits: of the losses, of the first gradients, and of how far the weights have moved.
_LOSS, _GRADIENT, _MOVEMENT = 1e-4, 1e-3, 2e-2
_IN_16_BITS = 50
_NOISE = 1e-3  # of the largest gradient; Adam moves a weight at full speed even if its gradient is only rounding


@dataclass(frozen=True)
class Difference:
    """How much one tensor or loss differs. `share` is the difference as a share of its limit."""

    name: str
    size: float
    share: float


class Comparison:
    """The differences of each kind, with the tensors in the model's order."""

    def __init__(self, run: Record, reference: Record, in_16_bits: bool) -> None:
        self._run, self._reference, self._slack = run, reference, _IN_16_BITS if in_16_bits else 1
        gap = ((run[LOSSES] - reference[LOSSES]).abs() / reference[LOSSES].abs().clamp(min=1e-3)).nan_to_num(torch.inf)
        self.loss = Difference(
            f"step {int(gap.argmax()) + 1}", float(gap.max()), float(gap.max()) / _LOSS / self._slack
        )
        here, there = (_final_sizes(record) for record in (run, reference))
        self.unmatched = [f"{name} (only in this run)" for name in here if name not in there]
        self.unmatched += [f"{name} (not in this run)" for name in there if name not in here]
        self.unmatched += [f"{name} (of another size)" for name, size in here.items() if there.get(name, size) != size]
        names = [name for name, size in here.items() if size == there.get(name)]
        self._floor = _NOISE * max(
            (float(values.norm()) for name, values in reference.items() if name.startswith(GRADIENT)), default=0
        )
        self.gradients = [self._gradient(name) for name in names if {GRADIENT + name} & {*run, *reference}]
        self.weights = [self._weight(name) for name in names]

    def _gradient(self, name: str) -> Difference:
        gradient, expected = (record.get(GRADIENT + name, torch.zeros(1)) for record in (self._run, self._reference))
        size = _ratio((gradient - expected).norm(), expected.norm() + self._floor)
        return Difference(name, size, size / _GRADIENT / self._slack)

    def _weight(self, name: str) -> Difference:
        final = self._reference[FINAL + name]
        gaps = (self._run[FINAL + name] - final).abs()
        movement = (final - self._reference[INITIAL + name]).square().mean().sqrt()
        is_noise = (gradient := self._reference.get(GRADIENT + name)) is not None and gradient.norm() < self._floor
        allowed = _MOVEMENT * self._slack * movement + 1e-6 * final.abs().max()
        return Difference(name, float(gaps.max()), 0.0 if is_noise else _ratio(gaps.quantile(0.6), allowed))

    @property
    def first_that_differs(self) -> Difference | None:
        return next((found for found in (*self.gradients, *self.weights, self.loss) if found.share > 1), None)

    def describe(self) -> str:
        lines = [f"  loss: {self.loss.size:.1e} of its value, at {self.loss.name}"]
        for what, unit, found in (("first gradients", " of its norm", self.gradients), ("weights", "", self.weights)):
            if largest := max(found, key=lambda difference: difference.size, default=None):
                lines.append(f"  {what}: {largest.size:.1e}{unit}, in {largest.name}")
        return "\n".join(lines)


def _final_sizes(record: Record) -> dict[str, int]:
    """Return the number of sampled entries of each tensor that has any."""
    return {
        name.removeprefix(FINAL): len(values)
        for name, values in record.items()
        if name.startswith(FINAL) and len(values)
    }


def _ratio(gap: Tensor, scale: Tensor) -> float:
    return float((gap / scale).nan_to_num(torch.inf)) if gap != 0 else 0.0
