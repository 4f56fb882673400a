"""action=verify: a few steps as configured, against the same steps done in another way."""

import itertools

import torch
from safetensors.torch import load_file, save_file

from stagewise.common.tree import map_tensors
from stagewise.data.feed import BatchStream
from stagewise.errors import StagewiseError, counted, listing
from stagewise.messages.protocol import Note, Outcome, Phase, Progress
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.training.context import ActionContext
from stagewise.training.objective import Objective
from stagewise.training.weight_samples import LOSSES
from stagewise.unsplit.comparison import Comparison
from stagewise.unsplit.plain_loop import train_plainly

_STEPS = 4
_KEPT = ".verify.safetensors"


def run(context: ActionContext) -> Outcome:
    engine, spec, kept = context.engine, context.engine.spec, context.run_dir / _KEPT
    assert context.samples
    if (
        not (spec.is_supervised or context.order.comparison)
        and type(context.objective).plain_twin is Objective.plain_twin
    ):
        raise StagewiseError(
            f"action=verify cannot check another objective than the shipped ones unless it defines plain_twin, and "
            f"{spec.objective['_target_']} does not. Define that, or compare the run's losses with those of "
            "partition=single trainer.microbatches=1."
        )
    stream = BatchStream(context.datasets.main, spec.trainer.epochs, 0, 0)
    batches, losses = list(itertools.islice(iter(stream.take, None), min(spec.trainer.steps or _STEPS, _STEPS))), []
    context.control.send(Phase(f"Taking {counted(len(batches), 'step')} with dropout off"))
    for step, batch in enumerate(batches, 1):
        losses.append(engine.train(batch, step)["loss"])
        context.control.send(Progress())
    record = context.samples.gather(engine.commands.issue(Command(CommandKind.SAMPLE))) | {LOSSES: torch.tensor(losses)}
    if context.order.comparison == "keep":
        save_file(record, kept)
        return Outcome()
    if context.order.comparison == "kept":
        other, reference = "another cut with other micro-batches", map_tensors(torch.Tensor.clone, load_file(kept))
        kept.unlink()
    else:
        context.control.send(Phase("Taking them again with a plain loop, on the unsplit model and whole batches"))
        other, reference = "plain PyTorch", train_plainly(spec, engine.model, context.objective, batches)
    comparison = Comparison(record, reference, in_16_bits=spec.trainer.precision != "fp32")
    context.control.send(Note(f"The largest differences from {other}:\n{comparison.describe()}"))
    if comparison.unmatched:
        return Outcome(
            error=f"This run does not hold the same tensors as {other}: {listing(comparison.unmatched, most=6)}."
        )
    if (first := comparison.first_that_differs) is None:
        context.control.send(Note(f"That is no more than rounding: this run learns the same as {other}."))
        return Outcome()
    where = (
        f"the loss at {first.name}"
        if first is comparison.loss
        else f"layer '{first.name.rpartition('.')[0] or first.name}' ({first.name})"
    )
    return Outcome(
        error=f"This run does not learn the same as {other}. The first to differ is {where}. A warning above may give "
        "the cause; else try trainer.microbatches=1, and then partition=single."
    )
