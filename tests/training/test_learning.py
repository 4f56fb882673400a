"""A run in which no trained weight gets a gradient stops, and one that only begins without goes on."""

import pytest

import stagewise
from stagewise import StagewiseError

from support.needs import long
from support.oracle import assert_exact
from support.runs import compose, losses, small_model

WHOLE_BATCHES = ("trainer.microbatches=1", "trainer.steps=6")


def own(name, **keywords):
    return {"_target_": f"support.gradientless.{name}", **keywords}


@pytest.mark.parametrize(
    ("last", "overrides", "words", "steps"),
    [
        ("Detach", [], "at step 1, though the loss is", 0),
        long("Detach", ["partition.replicas=2", "schedule.recompute=true"], "at step 1", 0),
        long("Sign", [], "other than zero in 10 steps", 9),
    ],
)
def test_a_run_without_gradients_stops(tmp_path, last, overrides, words, steps):
    config = compose(tmp_path, *overrides, model=small_model(last=own(last)))
    with pytest.raises(StagewiseError, match=rf"no trained weight gets a gradient {words}.*first\.weight"):
        stagewise.train(config, tmp_path / "run")
    assert len(losses(tmp_path / "run")) == steps and not (tmp_path / "run" / "weights").exists()


@pytest.mark.long
def test_a_loss_that_never_finds_anything_to_learn_fails_the_run(tmp_path):
    config = compose(tmp_path, *WHOLE_BATCHES, model=small_model() | {"loss": own("OfSmallBatches", below=0)})
    with pytest.raises(StagewiseError, match="gets a gradient other than zero in 6 steps"):
        stagewise.train(config, tmp_path / "run")


def test_empty_batches_and_a_stage_without_gradients_stop_nothing(tmp_path):
    model = small_model(act=own("Detach")) | {"loss": own("OfSmallBatches", below=3)}
    run = assert_exact(compose(tmp_path, *WHOLE_BATCHES, "partition.cuts=[block.0]", model=model), tmp_path / "run")
    assert [bool(loss) for loss in losses(run.run_dir)] == [False] * 4 + [True, False]
