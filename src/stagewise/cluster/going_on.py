"""`trainer.resume` for a run with no checkpoint: one that died before its first, or that generates or predicts."""

import dataclasses
import gzip
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.cluster.job import Job
from stagewise.config.keys import flat_keys
from stagewise.config.schema import Spec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, counted
from stagewise.messages.protocol import Inspection
from stagewise.storage.cache import cached
from stagewise.storage.checkpoints import CheckpointFolder
from stagewise.storage.outputs import copy_outputs, count_outputs
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import CHECKPOINTS, GENERATIONS, PREDICTIONS, UNFINISHED
from stagewise.storage.tensor_files import CHUNK_BYTES, StoredTensor
from stagewise.storage.unfinished import INPUTS, Unfinished

_WHOLE_BYTES, _SLICE_BYTES = 1 << 30, 1 << 16  # of larger weights, three slices of each tensor are compared
_MODEL_KEYS = ("layers", "module", "keywords", "output", "tie", "config", "frozen_dtype")


class GoingOn:
    """Takes up what an unfinished run left, and leaves the same for this one.

    In `job`, `trainer.resume` is the one that the unfinished run began with.
    """

    def __init__(self, job: Job) -> None:
        spec, traits = job.spec, job.spec.action_traits
        self.job, self._given = job, spec.trainer.resume
        self._source = Path(self._given).expanduser() if self._given else job.run_dir
        self._earlier = self._read(self._source) if self._given else None
        if self._earlier:
            trainer = dataclasses.replace(spec.trainer, resume=self._earlier.resume)
            self.job = dataclasses.replace(job, spec=dataclasses.replace(spec, trainer=trainer))
        if job.continuing and traits.writes_outputs and (record := Unfinished.read(job.run_dir)):
            self._source, self._earlier = job.run_dir, record
        self._total: int | None = None
        self._has_begun = False

    def _read(self, path: Path) -> Unfinished | None:
        spec, earlier = self.job.spec, Unfinished.read(path)
        if CheckpointFolder(path / CHECKPOINTS).newest_first():
            return None
        if not earlier:
            result = RunResult.read(path)
            for name in (GENERATIONS, PREDICTIONS) if result and result.status == "completed" else ():
                if (path / name).exists():
                    raise StagewiseError(f"trainer.resume={self._given} has finished. Its outputs are in {name}.")
            return None
        if earlier.action == "train":
            return None if spec.action_traits.needs_trained_model else earlier
        if earlier.action != spec.action:
            raise StagewiseError(
                f"trainer.resume={self._given} is an unfinished run of action={earlier.action}. Go on with the "
                "command that it printed, which is also in its logs/run.log."
            )
        return earlier

    @property
    def facts(self) -> dict[str, Any]:
        """The record by which worker 0 knows the earlier run's prompts or samples."""
        return {INPUTS: self._earlier.inputs} if self._earlier and self._earlier.inputs else {}

    @property
    def progress(self) -> str | None:
        """How many outputs are written, in words. It is None for other actions, and before the run has begun."""
        traits = self.job.spec.action_traits
        if not (self._has_begun and traits.writes_outputs):
            return None
        done, noun = count_outputs(self.job.run_dir), "answer" if traits.generates else "prediction"
        return f"{done:,} of {counted(self._total, noun)}" if self._total else counted(done, noun)

    def begin(self, inspection: Inspection, weights: Mapping[str, StoredTensor]) -> str | None:
        """Refuse other weights or settings than the earlier run had. Return a note, if this run goes on from one."""
        job, spec, earlier = self.job, self.job.spec, self._earlier
        resume = spec.trainer.resume and str(Path(spec.trainer.resume).expanduser().absolute())
        record, self._has_begun = Unfinished(spec.action, resume), True
        if spec.action_traits.trains and not CheckpointFolder(job.run_dir / CHECKPOINTS).newest_first():
            record.write(job.run_dir)
            return f"{self._given} has no checkpoint, so this run starts where that one did." if earlier else None
        if not spec.action_traits.writes_outputs:
            return None
        inputs, settings = inspection.data_info.get(INPUTS, {}), _deciding_keys(spec, inspection)
        record = dataclasses.replace(record, inputs=inputs, weights=_checksum(weights), settings=settings)
        self._total, self._has_begun = inputs.get("samples"), False
        if earlier:
            self._refuse_differences(earlier, record)
            if self._source.resolve() != job.run_dir.resolve():
                copy_outputs(self._source, job.run_dir)
        record.write(job.run_dir)
        self._has_begun = True
        return f"Going on after {self.progress}." if earlier else None

    def _refuse_differences(self, earlier: Unfinished, now: Unfinished) -> None:
        whose, anew = f"the outputs in {self._given or self._source}", "or drop trainer.resume to start anew"
        if earlier.weights != now.weights:
            raise StagewiseError(f"The weights are not those that made {whose}. Give the same ones, {anew}.")
        for key in sorted(earlier.settings.keys() | now.settings.keys()):
            if (was := earlier.settings.get(key)) != (value := now.settings.get(key)):
                raise StagewiseError(f"{key}={show(value)}, but {whose} were made with {show(was)}. Set that, {anew}.")

    def finish(self) -> None:
        (self.job.run_dir / UNFINISHED).unlink(missing_ok=True)


def _deciding_keys(typed: Spec, inspection: Inspection) -> dict[str, Any]:
    adapter, plain = inspection.model.adapter, typed.plain()
    keys = {
        "seed": inspection.spec.seed,
        "model": {key: plain["model"][key] for key in _MODEL_KEYS if plain["model"][key]},
        "adapter.alpha": adapter and adapter.alpha,
        "trainer.precision": typed.trainer.precision,
    }
    if typed.action_traits.generates:
        keys["generate"] = {key: value for key, value in plain["generate"].items() if key != "prompt"}
    elif (node := plain["data"][typed.main_split])["_target_"].startswith("stagewise."):
        keys["data"] = {key: value for key, value in node.items() if key not in ("path", "val_path")}
    return json.loads(json.dumps(dict(flat_keys(keys))))


def _checksum(weights: Mapping[str, StoredTensor]) -> str:
    """Return a digest of the weights. The host remembers it for as long as nothing has touched their files."""
    statuses = [os.stat(file) for file in sorted({stored.file for stored in weights.values()})]
    stamps = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return cached(
        ("checksum of weights", sorted(weights.items()), stamps),
        lambda folder: (folder / "digest").write_bytes(gzip.compress(_digest_of(weights).encode())),
        lambda folder: gzip.decompress((folder / "digest").read_bytes()).decode(),
    )


def _digest_of(weights: Mapping[str, StoredTensor]) -> str:
    digest, is_small = hashlib.sha256(), sum(stored.size for stored in weights.values()) <= _WHOLE_BYTES
    for name, stored in sorted(weights.items()):
        digest.update(repr((name, stored.dtype, stored.shape)).encode())
        size, length = stored.size, CHUNK_BYTES if is_small else _SLICE_BYTES
        with open(stored.file, "rb", buffering=0) as stream:
            for start in range(0, size, length) if is_small else (0, size // 2, max(0, size - length)):
                digest.update(os.pread(stream.fileno(), min(length, size - start), stored.start + start))
    return digest.hexdigest()
