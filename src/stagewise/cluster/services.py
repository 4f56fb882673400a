"""What workers ask of the coordinator: a store for addresses, stored tensors, and a place for checkpoints."""

import dataclasses
from collections import defaultdict
from pathlib import Path

from stagewise.cluster.hosts import Handlers, HostPool
from stagewise.errors import StagewiseError
from stagewise.messages import protocol
from stagewise.messages.events import CheckpointComing, Detail, Events
from stagewise.storage.checkpoints import Checkpoint, CheckpointFolder
from stagewise.storage.run_directory import CHECKPOINTS, FROZEN, UNFINISHED
from stagewise.storage.tensor_files import StoredTensor, read_bytes


class StoreService:
    """The key-value store in which the backends of one group of workers leave their addresses."""

    def __init__(self, pool: HostPool) -> None:
        self._pool = pool
        self._posted: dict[str, bytes] = {}
        self._readers: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)  # ranks, and their requests

    def handlers(self) -> Handlers:
        return {protocol.Post: self._post, protocol.LookUp: self._look_up}

    def _post(self, rank: int, request: protocol.Post) -> None:
        value = self._posted.setdefault(request.key, request.blob)
        for reader, number in ((rank, request.number), *self._readers.pop(request.key, [])):
            self._pool.send(protocol.Reply(reader, number, value))

    def _look_up(self, rank: int, request: protocol.LookUp) -> None:
        if request.key in self._posted:
            self._pool.send(protocol.Reply(rank, request.number, self._posted[request.key]))
        else:
            self._readers[request.key].append((rank, request.number))


class CheckpointService:
    """Reads and writes files for workers on other hosts, and completes a checkpoint once all workers have saved."""

    def __init__(
        self,
        pool: HostPool,
        events: Events,
        run_dir: Path,
        inspection: protocol.Inspection,
        stored: dict[int, dict[str, StoredTensor]],
        base_weights: str | None,
    ) -> None:
        """`stored` holds, for each rank, the only tensors that it may read. Frozen ones may lie in `base_weights`."""
        self._frozen_in = {"model_name": inspection.model.files.name, "weights": base_weights}
        self._frozen_files: dict[str, str] = {}
        self._reference_files: dict[str, str] = {}
        self.last_saved: Checkpoint | None = None
        self._pool, self._events, self._stored, self._spec = pool, events, stored, inspection.spec
        self._folder = CheckpointFolder(run_dir / CHECKPOINTS)
        self._reports: defaultdict[int, dict[int, protocol.Saved]] = defaultdict(dict)
        plain = inspection.spec.plain()
        self._description = {
            **{key: plain[key] for key in ("seed", "optimizer", "lr_scheduler", "reusable")},
            "model": inspection.model.to_stored(),
            "facts": inspection.data_info,
            "fitted": inspection.fitted,
        }

    def handlers(self) -> Handlers:
        return {protocol.ReadTensor: self._read, protocol.WriteFile: self._write, protocol.Saved: self._saved}

    def _read(self, rank: int, request: protocol.ReadTensor) -> None:
        if (stored := self._stored[rank].get(request.name)) is None:
            raise StagewiseError(f"worker {rank} asked for {request.name}, which is not its own.")
        self._pool.send(protocol.Reply(rank, request.number, read_bytes(stored, request.offset)))

    def _write(self, rank: int, request: protocol.WriteFile) -> None:
        self._folder.append(request.step, request.name, request.blob, request.last)
        self._pool.send(protocol.Reply(rank, request.number))

    def _saved(self, rank: int, report: protocol.Saved) -> None:
        self._reports[report.step][rank] = report
        if len(self._reports[report.step]) < len(self._stored):
            return
        reports = self._reports.pop(report.step)
        assert reports[0].state
        merged = {
            part: dict(sorted(item for saved in reports.values() for item in getattr(saved, part).items()))
            for part in ("files", "optimizer_values")
        }
        once = {name: merged["files"].pop(name) for name in list(merged["files"]) if name.startswith(f"{FROZEN}/")}
        reference = {file["sha256"] for name, file in once.items() if name.endswith("-reference.safetensors")}
        for name, digest in self._folder.keep_frozen(report.step, once).items():
            (self._reference_files if digest in reference else self._frozen_files)[name] = digest
        fingerprints = {name: digest for saved in reports.values() for name, digest in saved.fingerprints.items()}
        if fingerprints or self._reference_files:
            files = {"files": dict(self._frozen_files), "reference": dict(self._reference_files)}
            merged["frozen"] = {**self._frozen_in, **files, "fingerprints": fingerprints}
        self._events.emit(CheckpointComing())
        self.last_saved = self._folder.commit({**dataclasses.asdict(reports[0].state), **self._description, **merged})
        (self._folder.path.parent / UNFINISHED).unlink(missing_ok=True)
        self._events.emit(Detail(f"saved {self.last_saved.path}"))
        self._pool.send(protocol.Checkpointed(0, str(self.last_saved.path)))
        self._folder.prune(self._spec.trainer.keep_checkpoints, report.step)
