"""action=train: checks the data and runs the training loop."""

from stagewise.messages.protocol import Outcome
from stagewise.training.context import ActionContext
from stagewise.training.same_data import check_after_restart
from stagewise.training.trainer import Trainer


def run(context: ActionContext) -> Outcome:
    check_after_restart(context.engine.spec, context.datasets, context.order.facts)
    return Trainer(context).train()
