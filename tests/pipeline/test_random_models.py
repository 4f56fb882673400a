"""A random model of awkward parts, cut anywhere, learns what plain PyTorch does or has a caveat.

STAGEWISE_RANDOM_MODELS=500 tries that many.
"""

import os
import random

import pytest
import torch

import stagewise

from support import awkward
from support.needs import long
from support.oracle import train_plainly
from support.runs import compose, losses, weights

COUNT = int(os.environ.get("STAGEWISE_RANDOM_MODELS", "24"))


@pytest.mark.parametrize("seed", [seed if seed < 3 else long(seed) for seed in range(COUNT)])
def test_it_is_exact_or_has_a_caveat(tmp_path, seed):
    choose = random.Random(seed)
    kinds = choose.choices(awkward.EXACT, k=choose.randint(2, 5))
    if choose.random() < 0.35:
        kinds.insert(choose.randint(0, len(kinds)), choose.choice(awkward.INEXACT))
    kinds = [part for kind in kinds for part in (["alias", kind] if kind == "alias changed" else [kind])]
    as_module, options = (
        choose.random() < 0.5,
        choose.choice([{}] * 6 + [{"max_norm": 2.0}, {"scale_grad_by_freq": True}]),
    )
    names = [f"parts.{number}" if as_module else f"part{number}" for number in range(len(kinds))]
    cuts = sorted(choose.sample(names, choose.randint(0, 2)), key=names.index)
    microbatches = choose.choice([1, 2, 3, 4, 5, 6, 12])
    overrides = [
        f"partition.cuts=[{','.join(cuts)}]" if cuts else "partition=single",
        f"schedule={choose.choice(['zero_bubble', '1f1b', 'gpipe'])}",
        *(
            f"trainer.microbatches={microbatches}",
            f"seed={seed}",
            "trainer.steps=4",
            "trainer.trace_every=0",
            "backend=gloo",
        ),
    ]
    print(kinds, as_module, options, overrides)
    config = compose(tmp_path, *overrides, model=awkward.model_of(kinds, as_module, **options), data=awkward.DATA)
    result = stagewise.train(config, tmp_path / "run")
    can_be_exact = microbatches == 1 or (set(kinds) <= set(awkward.EXACT) and "scale_grad_by_freq" not in options)
    assert not (can_be_exact and result.caveats)
    if not result.caveats:
        expected_losses, expected_state = train_plainly(config)
        assert losses(result.run_dir) == pytest.approx(expected_losses, abs=1e-4, rel=1e-4)
        torch.testing.assert_close(weights(result.run_dir), dict(expected_state), atol=1e-4, rtol=1e-4)
