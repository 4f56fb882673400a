"""The loop of plain PyTorch, on the unsplit model and whole batches."""

import dataclasses
from collections.abc import Iterable

import torch

from stagewise.common.tree import map_tensors
from stagewise.config.schema import Spec
from stagewise.data.loader import Batch
from stagewise.model.calling import Caller
from stagewise.model.loss import Loss
from stagewise.model.no_randomness import NoRandomness
from stagewise.model.sources import AUTOCAST_TYPES
from stagewise.model.state import tensor_state
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.objective import Objective
from stagewise.training.optim.optimizer import ShardOptimizer
from stagewise.training.weight_samples import FINAL, INITIAL, LOSSES, Record, gradient_sums, sampled
from stagewise.unsplit.model import build_unsplit


def train_plainly(spec: Spec, resolved: ResolvedModel, objective: Objective, batches: Iterable[Batch]) -> Record:
    resolved = dataclasses.replace(resolved, packed=False, tracing=None)
    model, loss = build_unsplit(spec, resolved), Loss(resolved, spec.seed)
    forward = Caller(model, resolved).run if resolved.module else model

    def supervised(batch: Batch) -> torch.Tensor:
        return loss(forward(batch.input), batch.target)["loss"]

    loss_of = supervised if spec.is_supervised else objective.plain_twin(model, forward)
    modules = (model, loss.layer.module) if spec.is_supervised else (model,)
    names = {name: param for module in modules for name, param in module.named_parameters() if param.requires_grad}
    optimizer, autocast = ShardOptimizer(spec, names), AUTOCAST_TYPES.get(spec.trainer.precision)
    optimizer.train(True)

    def weights(prefix: str) -> Record:
        return {name: values for module in modules for name, values in sampled(prefix, tensor_state(module)).items()}

    record, losses = weights(INITIAL), []
    for step, batch in enumerate(batches, 1):
        input, target = map_tensors(torch.Tensor.clone, (batch.input, batch.target))
        with NoRandomness():
            with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                losses.append(loss_of(dataclasses.replace(batch, input=input, target=target)))
            losses[-1].backward()
        if spec.trainer.clip_norm:
            torch.nn.utils.clip_grad_norm_(names.values(), spec.trainer.clip_norm)
        record |= gradient_sums(names) if step == 1 else {}
        optimizer.step(step)
    return record | weights(FINAL) | {LOSSES: torch.stack(losses).detach().float()}
