"""One try at an action, with fresh workers: from their start until they finish, or one fails."""

import dataclasses
import shutil
from collections.abc import Callable

from stagewise.cluster.hosts import HostPool
from stagewise.cluster.job import Job
from stagewise.cluster.resume import ResumeSource
from stagewise.cluster.services import CheckpointService
from stagewise.cluster.worker_group import WorkerGroup
from stagewise.errors import Fault, StagewiseError, shown_path
from stagewise.messages import protocol
from stagewise.messages.events import AttemptBegan, Events, TrainingBegan, WorkersConnected, WorkersDone
from stagewise.planning.plan import Plan
from stagewise.storage.checkpoints import Checkpoint, CheckpointFolder, best_of
from stagewise.storage.export import draft_of, export
from stagewise.storage.run_directory import ADAPTER, BEST_WEIGHTS, CHECKPOINTS, FINAL_WEIGHTS
from stagewise.storage.tensor_files import StoredTensor
from stagewise.storage.weights import Weights, overlaid


class Attempt:
    """Tells each worker what to load, serves the workers while they run the action, and exports the weights."""

    def __init__(
        self,
        job: Job,
        pool: HostPool,
        events: Events,
        inspection: protocol.Inspection,
        plan: Plan,
        source: ResumeSource,
        comparison: protocol.Comparison | None = None,
    ) -> None:
        """Refuse stored weights that do not fit the model."""
        self._job, self._pool, self._events, self._inspection = job, pool, events, inspection
        self._spec, self._comparison = inspection.spec, comparison
        self._stored = source.stored_for_workers(inspection, plan)
        self._earlier = source.earlier_checkpoints()
        self._resumed = source.training_state(self._spec)
        self._checkpoints = CheckpointService(
            pool, events, job.run_dir, inspection, self._stored, source.base_weights(self._spec)
        )
        self._fingerprints, self._weights = source.fingerprints, source.weights
        self._error: str | None = None  # after which the workers are saving
        self._owes_conclusion = False

    @property
    def started_from(self) -> dict[str, StoredTensor]:
        """The stored tensors that the workers load."""
        return {name: tensor for stored in self._stored.values() for name, tensor in stored.items()}

    @property
    def val_loss(self) -> float | None:
        """The validation loss of the last checkpoint, if it has one."""
        saved = self._checkpoints.last_saved
        return saved.manifest["val_loss"] if saved else None

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint by `trainer.monitor`. It may lie in the run that this one resumed."""
        this_run = CheckpointFolder(self._job.run_dir / CHECKPOINTS).newest_first()
        return best_of([*this_run, *self._earlier]) if self._checkpoints.last_saved else None

    def run(self, group: WorkerGroup, on_ready: Callable[[], None]) -> protocol.Outcome:
        pool, events, state = self._pool, self._events, self._resumed or protocol.TrainingState()
        events.emit(AttemptBegan(state.step, evaluated=state.val_loss is not None))
        group.start(self._order, {**self._checkpoints.handlers(), protocol.Failing: self._on_failing})
        self._owes_conclusion = bool(self._spec.callbacks)
        events.emit(WorkersConnected(group.workers))
        events.emit(protocol.Phase("Building the layers, and loading their weights"))
        self._refuse_other_code(group.await_all(protocol.Ready, "building the layers"))
        on_ready()
        pool.stop_gracefully_from_now()
        if self._spec.action_traits.trains:
            pool.announce("All workers have joined; training. Progress and results are on worker 0's host.")
            events.emit(TrainingBegan(self._inspection.total_steps))
        try:
            done = group.await_all(protocol.Done, "a step")
        except (StagewiseError, OSError) as later:
            if not self._error:
                raise
            events.warn(f"The weights could not be saved: {later}")
            raise StagewiseError(self._error) from None
        events.emit(WorkersDone({rank: answer.figures for rank, answer in done.items()}))
        outcome = dataclasses.replace(done[0].outcome, error=self._error or done[0].outcome.error)
        if not outcome.error:
            self._conclude(group, outcome)
        return outcome

    def _on_failing(self, _: int, failing: protocol.Failing) -> None:
        self._error = failing.text if failing.culprit is None else f"{self._pool.name(failing.culprit)}: {failing.text}"

    def conclude_after_error(self) -> None:
        """Let the callbacks end, if worker 0 is still alive."""
        seconds, order = self._spec.timeouts.shutdown, protocol.Conclude(0, "failed", at_once=True)
        if self._owes_conclusion and not self._pool.last_order(order, protocol.Concluded, seconds):
            self._events.warn(f"A callback's on_end did not return within {seconds:g} s (timeouts.shutdown).")

    def _order(self, rank: int) -> protocol.RunAction:
        resumed = self._resumed
        if rank and resumed:  # callbacks may keep samples, and an evaluation names the data
            resumed = dataclasses.replace(resumed, callbacks={}, evaluation=None)
        return protocol.RunAction(
            rank,
            stored=self._stored[rank],
            resumed=resumed,
            compare_code=len(self._pool.hosts) > 1 and not self._spec.topology.allow_other_code,
            fitted=None if rank else self._inspection.fitted,
            run_dir=str(self._job.run_dir) if self._pool.host_of(rank).is_own else None,
            facts={} if rank else self._inspection.data_info,
            comparison=self._comparison,
            fingerprints=self._fingerprints,
        )

    def _refuse_other_code(self, ready: dict[int, protocol.Ready]) -> None:
        pool, first_with = self._pool, dict[str, int]()
        for rank, answer in ready.items():
            for module, fingerprint in answer.code.items():
                first = first_with.setdefault(module, rank)
                if ready[first].code[module] != fingerprint and pool.host_of(first) is not pool.host_of(rank):
                    raise StagewiseError(
                        f"The module {module} differs between {pool.name(first)} and {pool.name(rank)}, so they "
                        "may not train the same model. Copy or install it again. If the difference is meant, add "
                        "topology.allow_other_code=true."
                    )

    def _conclude(self, group: WorkerGroup, outcome: protocol.Outcome) -> None:
        status = "interrupted" if outcome.stopped else "completed"
        if (saved := self._checkpoints.last_saved) and status == "completed":
            self._export(group, saved)
        elif self._spec.adapter.merge and self._spec.action_traits.needs_trained_model and status == "completed":
            assert self._weights
            self._merge(group, self._weights)
            self._events.note(f"Wrote the merged model to {shown_path(self._job.run_dir / FINAL_WEIGHTS)}")
        if self._owes_conclusion:
            self._owes_conclusion = False
            self._pool.send(protocol.Conclude(0, status))
            group.await_all(protocol.Concluded, "a callback's on_end", ranks=[0])
        group.let_exit()

    def _merge(self, group: WorkerGroup, weights: Weights) -> None:
        """Have worker 0 write weights/, since this process never imports torch."""
        self._events.emit(protocol.Phase("Merging the adapter into the model"))
        folder, stored = self._job.run_dir / FINAL_WEIGHTS, overlaid(self.started_from, weights.tensors)
        inspection = self._inspection
        self._pool.send(
            protocol.Merge(0, inspection.model, inspection.profile, stored, weights.description, str(folder))
        )
        try:
            group.await_all(protocol.Written, "merging a layer", ranks=[0])
        except Fault as fault:  # a restart would only fail here again
            raise StagewiseError(f"adapter.merge=true: the merged model could not be written: {fault}") from None
        finally:
            shutil.rmtree(draft_of(folder), ignore_errors=True)

    def _export(self, group: WorkerGroup, saved: Checkpoint) -> None:
        run_dir, model = self._job.run_dir, self._inspection.model
        export(saved, run_dir / (ADAPTER if model.adapter else FINAL_WEIGHTS), model.files)
        if (best := self.best) and best.step != saved.step:
            export(best, run_dir / BEST_WEIGHTS, model.files)
        else:
            shutil.rmtree(run_dir / BEST_WEIGHTS, ignore_errors=True)  # from before a resume
        if model.adapter and self._spec.adapter.merge:
            self._merge(group, Weights.of(saved))
        elif model.adapter:
            shutil.rmtree(run_dir / FINAL_WEIGHTS, ignore_errors=True)  # merged before a resume
