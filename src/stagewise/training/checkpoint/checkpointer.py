"""Saves and restores one worker's layers, a layer at a time."""

import dataclasses
import hashlib
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from safetensors.torch import save
from torch import Tensor

from stagewise.common.limits import available_memory
from stagewise.devices.allocator import release_freed_memory
from stagewise.errors import StagewiseError
from stagewise.messages.control import Control
from stagewise.messages.protocol import Failure, Saved, TrainingState
from stagewise.pipeline.commands import Command
from stagewise.storage.checkpoints import OBJECTIVE, OPTIMIZER, OPTIMIZER_SEPARATOR, WEIGHTS, file_name
from stagewise.storage.run_directory import FROZEN
from stagewise.storage.weights import LOSS
from stagewise.training.checkpoint.optimizer_state import OptimizerRecord, restore_optimizer
from stagewise.training.checkpoint.reference import Reference
from stagewise.training.checkpoint.tensor_store import TensorStore
from stagewise.training.engine import Engine
from stagewise.training.optim.update import Update

# A snapshot of up to this share of the free memory is written while training goes on. It is small because other
# workers on the host do the same, and a container's limit may lie below what the host reports.
_SNAPSHOT_SHARE = 0.02
_OF_OBJECTIVE = OBJECTIVE + OPTIMIZER_SEPARATOR


class Checkpointer:
    """Writes this worker's weights and optimizer state into a checkpoint, and reads them back."""

    def __init__(self, engine: Engine, tensors: TensorStore, control: Control) -> None:
        self._engine, self._tensors, self._control = engine, tensors, control
        self._reference: Reference | None = None
        self._writer: threading.Thread | None = None
        names = [*(name for stage in engine.plan.stages for name in stage.layers), LOSS]
        self._numbers = {name: number for number, name in enumerate(names)}

    def restore(self, resumed: TrainingState | None) -> None:
        engine, tensors, update = self._engine, self._tensors, self._engine.update
        engine.load_weights()
        if engine.objective.needs_reference:
            self._reference = Reference(engine.model, engine.shard, tensors, bool(update), bool(resumed))
            engine.objective.reference = self._reference
        if update and resumed:
            update.scale.restore(resumed.loss_scale)
            restore_optimizer(update, resumed, tensors.stored, tensors.read, engine.inexact)
        if keys := [key for key in tensors.stored if key.startswith(_OF_OBJECTIVE)]:
            engine.objective.load_state({key.removeprefix(_OF_OBJECTIVE): tensors.read(key) for key in keys})

    def save(self, command: Command, state: TrainingState | None = None) -> None:
        """Write this worker's files and report them. `state` is worker 0's. The coordinator waits for all reports."""
        self.wait()
        update = self._engine.update
        assert update
        update.train(False)
        if state:
            schedule_state = update.optimizers[0].schedule_state()
            state = dataclasses.replace(
                state, schedule_state=schedule_state, loss_scale=update.scale.state(), saved_for_evaluation=True
            )
        is_copy, frozen = self._engine.pipeline.replica > 0, self._engine.frozen
        unchanged = {} if is_copy else frozen.unchanged(self._engine.shard)
        # A window fills the worker's memory, so the files are made in its room, and written before it fills again.
        frozen.streamed.window.empty()
        report = Saved(command.step, {}, {}, state, frozen.fingerprints(unchanged))
        for number, lot in enumerate(frozen.to_write_once(unchanged)):
            self._write_file(file_name(FROZEN, number, f"worker-{self._engine.rank}"), _serialise(lot), report)
        for lot in self._reference.to_write_once() if self._reference and not is_copy else ():
            self._write_file(file_name(FROZEN, self._engine.rank, "reference"), _serialise(lot), report)
        groups = [] if is_copy else list(self._groups(update, report.optimizer_values, unchanged))
        contents = ((name, _serialise(tensors)) for name, tensors in groups)
        size = sum(tensor.nbytes for _, tensors in groups for tensor in tensors.values())
        if command.last or frozen.streamed.names or size > _SNAPSHOT_SHARE * available_memory():
            release_freed_memory()
            self._write(contents, report)
        else:
            self._writer = threading.Thread(target=self._write_behind, args=(list(contents), report), daemon=True)
            self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def _groups(
        self, update: Update, plain_values: dict[str, Any], left_out: Collection[str]
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        shard, rename = self._engine.shard, self._engine.model.stored_name
        record = OptimizerRecord(update)
        plain_values.update(record.values)
        for layer in self._numbers:
            state = shard.state_of(layer) if layer in shard.layers else {}
            weights = {rename(name): tensor for name, tensor in state.items() if name not in left_out}
            moments = record.tensors.get(layer)
            for kind, tensors in ((WEIGHTS, weights), (OPTIMIZER, moments)):
                if tensors:
                    yield file_name(kind, self._numbers[layer], layer), tensors
        if self._engine.rank == 0 and (state := self._engine.objective.state()):
            named = {_OF_OBJECTIVE + key: tensor for key, tensor in state.items()}
            yield file_name(OPTIMIZER, len(self._numbers), OBJECTIVE), named

    def _write(self, contents: Iterable[tuple[str, bytes]], report: Saved) -> None:
        for name, content in contents:
            self._write_file(name, content, report)
            del content  # free it before the next file is serialised
        self._control.send(report)

    def _write_file(self, name: str, content: bytes, report: Saved) -> None:
        self._tensors.write(report.step, name, content)
        report.files[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}

    def _write_behind(self, contents: list[tuple[str, bytes]], report: Saved) -> None:
        try:
            self._write(contents, report)
        except StagewiseError as error:
            self._control.send(Failure(str(error)))


def _serialise(tensors: dict[str, Tensor]) -> bytes:
    """Serialise the tensors with safetensors, which needs them contiguous and in separate memory."""
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        dense = tensor.to_dense().cpu().contiguous()
        separate[name] = dense.clone() if dense.untyped_storage().data_ptr() in seen else dense
        seen.add(dense.untyped_storage().data_ptr())
    return save(separate, metadata={"format": "pt"})
