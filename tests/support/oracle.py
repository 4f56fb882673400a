"""Plain PyTorch on the unsplit model and whole batches."""

import itertools

import hydra.utils
import pytest
import torch
from torch.utils.data import DataLoader

import stagewise

from support.runs import losses, weights


def _made(node):
    target = hydra.utils.get_object(node["_target_"])
    is_the_function = not isinstance(target, type) and len(node) == 1
    return target if is_the_function else hydra.utils.instantiate(node, _convert_="all")


def train_plainly(config, model=None, make_scheduler=None):
    """Losses and final state. Only the initial weights come from stagewise."""
    model = (model or stagewise.build_model(config)).train()
    collate = _made(config.data.collate) if config.data.collate else None
    loader = DataLoader(hydra.utils.instantiate(config.data.train), config.data.batch_size, collate_fn=collate)
    loss_of = _made(config.model.loss)
    settings = {key: value for key, value in config.optimizer.items() if key != "groups"}
    optimizer = hydra.utils.instantiate(settings, [part for part in model.parameters() if part.requires_grad])
    scheduler = make_scheduler(optimizer) if make_scheduler else None
    history = []
    for x, y in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), config.trainer.steps):
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        if config.trainer.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.trainer.clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        history.append(loss.item())
    return history, model.state_dict()


def assert_exact(config, run_dir, **oracle):
    result = stagewise.train(config, run_dir)
    expected_losses, expected_state = train_plainly(config, **oracle)
    assert losses(run_dir) == pytest.approx(expected_losses, abs=1e-4, rel=1e-4)
    torch.testing.assert_close(weights(run_dir), dict(expected_state), atol=1e-4, rtol=1e-4)
    return result


def assert_same_run(run_dir, reference, tolerance=1e-5):
    assert losses(run_dir) == pytest.approx(losses(reference), abs=tolerance)
    torch.testing.assert_close(weights(run_dir), weights(reference), atol=tolerance, rtol=tolerance)
