"""An objective from outside the package trains across workers as a plain loop would."""

import pytest
import torch
from torch.nn import functional

import stagewise
from stagewise import StagewiseError

from support.datasets import vectors
from support.needs import long
from support.runs import compose, dataset, metrics, small_data, weights

OWN = ["+objective._target_=support.hard_examples.HardExamples", "+objective.share=0.5"]


def on_the_harder_half(model, inputs, labels):
    losses = functional.cross_entropy(output := model(inputs), labels, reduction="none")
    is_hard = losses >= losses.detach().quantile(0.5)
    return losses[is_hard].mean(), (output.argmax(1) == labels)[is_hard].float().mean()


@pytest.mark.parametrize(
    "partition", ["partition.stages=3", long("partition=ushape"), long("partition.replicas=2"), long("partition=auto")]
)
def test_two_passes_for_one_update(tmp_path, partition):
    data = small_data(batch_size=25, val=dataset("vectors"))
    config = compose(tmp_path, *OWN, partition, "trainer.steps=6", "optimizer.momentum=0", data=data)
    model = stagewise.build_model(config)
    stagewise.train(config, tmp_path / "run")

    *steps, evaluation = metrics(tmp_path / "run")
    batches = list(zip(*(tensor.split(25) for tensor in vectors().tensors), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr)
    for record, batch in zip(steps, batches * 3, strict=True):
        loss, right = on_the_harder_half(model, *batch)
        assert (record["loss"], record["right"]) == pytest.approx((loss.item(), right.item()), abs=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path / "run"), dict(model.state_dict()), atol=1e-5, rtol=0)
    scores = [on_the_harder_half(model, *batch)[0].item() for batch in batches]
    assert evaluation["val_loss"] == pytest.approx(sum(scores) / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [([*OWN, "action=verify"], "cannot check another objective"), (["+objective._target_=torch.nn.Tanh"], "subclass")],
)
def test_what_cannot_work_is_refused(tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(compose(tmp_path, *overrides), tmp_path / "run")
