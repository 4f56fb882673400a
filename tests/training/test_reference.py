"""An objective's reference is the model that the run started from, also after a resume elsewhere."""

import shutil

import pytest
import torch

import stagewise

from support.datasets import vectors
from support.runs import compose, dataset, metrics, small_data

DRIFT = ["+objective._target_=support.drift.Drift", "adapter=lora", "adapter.also_train=[head]", "optimizer.lr=0.2"]


@pytest.mark.long
def test_the_reference_is_the_start_of_each_run(tmp_path, reference):
    inputs, data = vectors().tensors[0], small_data(batch_size=len(vectors()), val=dataset("vectors"))

    def train(name, *overrides):
        run_dir = stagewise.train(compose(tmp_path, *DRIFT, *overrides, data=data), tmp_path / name).run_dir
        lines = metrics(run_dir)
        return [line["drift"] for line in lines if "drift" in line], lines[-1]["val_drift"]

    def drift(run, start):
        return pytest.approx(torch.abs(stagewise.load_model(tmp_path / run)(inputs) - start).mean().item(), abs=1e-5)

    base = stagewise.load_model(reference())(inputs)
    steps, last = train("first", f"model.weights={reference() / 'weights'}", "trainer.steps=2")
    assert steps[0] == 0 < steps[1] and last == drift("first", base)

    start = stagewise.load_model(tmp_path / "first")(inputs)
    steps, last = train("second", f"model.weights={tmp_path / 'first'}", "trainer.steps=2")
    assert steps[0] == 0 and last == drift("second", start)
    shutil.rmtree(tmp_path / "first")
    _, last = train("resumed", f"trainer.resume={tmp_path / 'second'}", "trainer.steps=4", "partition=single")
    assert last == drift("resumed", start)
    assert train("scored", f"model.weights={tmp_path / 'resumed'}", "action=evaluate")[1] == drift("resumed", start)
