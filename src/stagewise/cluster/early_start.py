"""Starts the workers of worker 0's host with it, so that they import the slow libraries while it inspects the job."""

from collections.abc import Mapping
from typing import Any

from stagewise.cluster.hosts import HostPool
from stagewise.config.actions import Scope
from stagewise.config.schema import Spec
from stagewise.messages.protocol import Preload
from stagewise.storage.resolved_model import stored_adapter

# Between them, these import nearly all that any family of models needs.
_TRANSFORMERS = ("transformers.modeling_layers", "transformers.models.auto.modeling_auto")


def start_early(pool: HostPool, spec: Spec, start: Mapping[str, Any]) -> list[int]:
    """Start worker 0, and its neighbours if they have anything to import. Return the ranks of those neighbours."""
    has_adapter = spec.adapter.kind != "none" or stored_adapter(start)
    libraries = (*(_TRANSFORMERS if spec.model.name else ()), *(("peft",) if has_adapter else ()))
    is_worth_it = libraries and spec.action_traits.scope is Scope.MODEL
    neighbours = [rank for rank in pool.host_of(0).ranks if rank and is_worth_it]
    for rank in (0, *neighbours):
        pool.spawn(rank)
        pool.send(Preload(rank, spec.backend.kind, libraries))
    return neighbours
