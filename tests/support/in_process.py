"""A job's model as a worker holds it, and merged, without starting workers."""

from types import SimpleNamespace

import torch

import stagewise
from stagewise.config.spec import make_spec
from stagewise.data.info import DataInfo
from stagewise.inspection.resolving import resolve_model
from stagewise.kernels.routing import route_frozen
from stagewise.model.builder import CPU, BuildOptions
from stagewise.model.shard import ModelShard
from stagewise.model.sources import open_builder
from stagewise.planning.plan import Streaming
from stagewise.training.checkpoint.frozen import FrozenWeights
from stagewise.training.checkpoint.tensor_store import read_stored
from stagewise.training.checkpoint.unread import leave_unread
from stagewise.training.datasets import Datasets
from stagewise.unsplit.merging import Merge
from stagewise.unsplit.model import stored_for


class InProcess:
    def __init__(self, overrides):
        self.spec = make_spec(stagewise.compose(overrides))
        datasets = Datasets(self.spec, None)
        batch = datasets.sample()
        self.model = resolve_model(self.spec, datasets, batch, DataInfo(datasets.main, batch, {}), {})
        self.layers, self.stored = stored_for(self.model, None)

    def as_a_worker_holds_it(self):
        builder = open_builder(self.model, self.spec.seed)
        store = SimpleNamespace(stored=self.stored, read=lambda key: read_stored(self.stored[key]))
        frozen = FrozenWeights(builder, store, {}, (), True, Streaming())

        def compact(holder, initialise):
            leave_unread(builder, store, CPU, holder, trains=True)
            frozen.compact(CPU, holder, initialise)

        options = BuildOptions(compact=compact)
        shard = ModelShard(builder, {layer.name: options for layer in builder.layers})
        with torch.no_grad():
            shard.load(frozen.read, print)
        route_frozen(builder.model, compiles=False)
        return builder.model

    def merged(self, folder):
        Merge(self.model, self.layers, self.stored).write_weights(folder, {}, lambda: None)
        return folder
