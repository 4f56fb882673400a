"""Scores a dataset, for action=evaluate and in the course of training."""

import math
from typing import Any

from stagewise.data.loader import Loader
from stagewise.messages.control import Stopped
from stagewise.messages.protocol import Evaluated
from stagewise.pipeline.commands import CommandKind
from stagewise.pipeline.pipeline import add_up
from stagewise.storage.result import SCORED
from stagewise.training.context import ActionContext
from stagewise.training.exact_match import score_answers
from stagewise.training.measuring import finite_only
from stagewise.training.stopping import between_steps
from stagewise.training.tally import Tally


def evaluate(context: ActionContext, loader: Loader, step: int) -> dict[str, Any]:
    """Score the whole set as if it were one batch, and tell the callbacks and the coordinator."""
    tally = Tally(context, loader)
    with context.engine.evaluating():
        loader = loader.watched(tally.add)
        found = context.engine.objective.evaluate(loader) or _scores(context, loader)
        found |= score_answers(context)
    scores = {f"val_{name}": value for name, value in found.items()}
    if not math.isfinite(scores["val_loss"]):
        raise Stopped(
            f"the validation loss is {scores['val_loss']} at step {step}. "
            f"Look for NaN in {loader.key}, and check that not all of its targets are ignored."
        )
    with between_steps():
        record = context.callbacks.evaluation({"step": step, **finite_only(scores, context.control)})
    record |= {SCORED: tally.record(step)}
    context.control.send(Evaluated(record))
    return record


def _scores(context: ActionContext, loader: Loader) -> dict[str, float]:
    totals, weights = {"loss": 0.0}, 0.0
    right = counted = 0
    is_mean = False
    for _, results in context.engine.infer_all(CommandKind.EVALUATE, loader):
        terms, (weight, *_), batch_right, batch_counted = zip(*results, strict=True)
        is_mean = weight is not None
        if weight != 0:
            totals = add_up([totals, {name: value * (weight or 1) for name, value in add_up(terms).items()}])
            weights += weight or 0
        right, counted = right + sum(batch_right), counted + sum(batch_counted)
    scores = {name: value / weights if weights else math.nan if is_mean else value for name, value in totals.items()}
    scores |= {"accuracy": right / counted} if counted else {}
    return scores | context.engine.metrics()
