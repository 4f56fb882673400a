"""action=evaluate: scores the model on a dataset."""

from stagewise.messages.protocol import Outcome
from stagewise.training.context import ActionContext
from stagewise.training.evaluation import evaluate
from stagewise.training.samples import Samples


def run(context: ActionContext) -> Outcome:
    samples = Samples(context)
    evaluate(context, context.datasets.main, context.state.step)
    samples.take(context.state.step, is_last=True)
    return Outcome()
