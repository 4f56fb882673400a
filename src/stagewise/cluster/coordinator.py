"""Coordinates a run: starts attempts until one ends, and reports the result."""

import contextlib
import os
import shutil

from stagewise.cluster.attempt import Attempt
from stagewise.cluster.conversation import Conversation
from stagewise.cluster.early_start import start_early
from stagewise.cluster.going_on import GoingOn
from stagewise.cluster.hosts import HostLost, HostPool, Interrupted
from stagewise.cluster.job import Job
from stagewise.cluster.machines import Machines
from stagewise.cluster.network import LinksFailed
from stagewise.cluster.offload import fit_to_memory
from stagewise.cluster.planning import check_fit, choose_plan
from stagewise.cluster.provenance import Provenance, model_digests
from stagewise.cluster.recut import Recutter
from stagewise.cluster.restarts import Restarts
from stagewise.cluster.resume import ResumeSource, past_the_end, with_seed
from stagewise.cluster.takeover import Takeover
from stagewise.cluster.topologies.base import HostsGone, Topology
from stagewise.cluster.verification import other_run
from stagewise.cluster.worker_group import WorkerGroup, await_answers
from stagewise.common.signals import on_stop_signal
from stagewise.config.actions import Scope
from stagewise.config.resolvers import in_batch_job
from stagewise.config.stored_run import with_stored_base
from stagewise.errors import Fault, StagewiseError, counted, explain_os_error, shown_path
from stagewise.messages import protocol
from stagewise.messages.events import (
    Detail,
    Events,
    NetworkChecked,
    Restarting,
    RunAccepted,
    RunEnded,
    RunStarted,
    WorkersPlaced,
)
from stagewise.planning.disclosure import disclose
from stagewise.planning.plan import Plan
from stagewise.planning.planner import Planner
from stagewise.storage.checkpoints import CheckpointFolder
from stagewise.storage.export import draft_of
from stagewise.storage.lock import locked
from stagewise.storage.result import RunResult
from stagewise.storage.run_directory import CHECKPOINTS, EXPORT
from stagewise.storage.unfinished import DATASETS

_LAST_WORDS_SECONDS = 2.0


def coordinate(job: Job, topology: Topology, events: Events) -> RunResult:
    with contextlib.nullcontext() if job.is_locked else locked(job.run_dir):
        return Coordinator(job, topology, events).run()


class Coordinator:
    """Decides for a whole run, on worker 0's host: where the model is cut, and when workers start and restart."""

    def __init__(self, job: Job, topology: Topology, events: Events) -> None:
        self._going_on, self._takeover = GoingOn(job), Takeover(job, events)
        job = self._going_on.job
        self._job, self._topology, self._events = job, topology, events
        self._spec, self._action = job.spec, job.spec.action_traits
        self._pool = HostPool(job.spec, events)
        self._conversation = Conversation(self._pool, events)
        self._folder = CheckpointFolder(job.run_dir / CHECKPOINTS)
        self._restarts = Restarts(job.spec.trainer.max_restarts, job.restarts)
        self._result = RunResult(job.run_dir, "failed", resumed_from=job.spec.trainer.resume)
        self._recutter = Recutter(job, self._pool, topology, events)
        self._provenance = Provenance(job)
        self._is_restart = self._is_announced = self._has_begun = False
        self._current: Attempt | None = None
        # The first attempt finds these, and restarts keep them until a host is gone.
        self._inspection: protocol.Inspection | None = None
        self._planned: tuple[Planner, Plan] | None = None

    def run(self) -> RunResult:
        job, result, pool = self._job, self._result, self._pool
        self._events.emit(RunStarted(job.run_dir, job.spec, job.command, tentative=self._takeover.is_pending))
        with on_stop_signal(pool.signal):
            try:
                self._enter_directory()
                self._topology.open(pool)
                self._restarts.run(self._attempt_unless_stopping, self._recover_from, self._is_curable)
                self._going_on.finish()
                result.status = "completed"
            except Interrupted:
                result.status, result.signal = "interrupted", pool.stop_signal
            except StagewiseError as error:
                result.error, result.host_lost = str(error), isinstance(error, HostLost)
            except OSError as error:
                result.error = explain_os_error(error, job.run_dir)
            except BaseException as error:
                result.error = f"stagewise itself failed: {error!r}"
                raise
            finally:
                with contextlib.suppress(Interrupted):
                    if result.error and self._current:
                        self._current.conclude_after_error()
                with contextlib.suppress(Interrupted, StagewiseError, OSError):
                    pool.halt(_LAST_WORDS_SECONDS)
                self._folder.tidy()
                self._leave_directory()
                result.restarts = self._restarts.used
                self._events.emit(RunEnded(result, *self._how_to_go_on()))
                self._topology.close(pool, result)
        return result

    def _enter_directory(self) -> None:
        if not self._takeover.is_pending:
            self._takeover.confirm()
        elif self._action.scope not in (Scope.PLAN, Scope.NETWORK):  # those have nothing to keep
            self._takeover.make_room()

    def _accept(self) -> None:
        """Take the directory over. The layers are built and the callbacks have started, so no refusal is left."""
        if self._takeover.is_pending:
            self._takeover.confirm()
            self._events.emit(RunAccepted())
        self._provenance.write()

    def _on_ready(self, group: WorkerGroup) -> None:
        self._accept()
        if self._action.converses:
            self._conversation.hold(group)

    def _leave_directory(self) -> None:
        # A launcher's next try counts as continuing, and would take the earlier run's checkpoints for its own.
        is_requeued = in_batch_job() and self._result.status == "interrupted"
        is_retried = not self._result.ok and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        with contextlib.suppress(OSError):  # the earlier run is whole in either place
            if is_requeued or is_retried:
                self._accept()
            self._takeover.undo()

    def _attempt_unless_stopping(self) -> None:
        try:
            self._attempt()
        except Fault as fault:
            if not self._pool.stop_signal:
                raise
            self._events.warn(f"{fault} The run was stopping, and could not save.")
            raise Interrupted from None

    def _attempt(self) -> None:
        """Start workers and run the action to its end. Raise Fault if a worker, a link or a host fails."""
        if self._action.scope is Scope.WEIGHTS:
            return self._export()
        self._folder.tidy()
        is_first = not self._is_announced
        is_recut = not is_first and self._regroup()
        source = ResumeSource(self._job, self._folder, self._events.warn, self._is_restart or self._job.continuing)
        inspection = self._inspection = self._inspection or self._inspect(source)
        planner, plan = self._planned = self._planned or self._choose_plan(inspection)
        if self._action.scope is Scope.PLAN:
            return

        other = other_run(self._pool, inspection, plan) if self._action.verifies else None
        comparison: protocol.Comparison | None = "keep" if other else None
        attempt = self._current = Attempt(self._job, self._pool, self._events, inspection, plan, source, comparison)
        if is_first:
            self._announce(inspection, plan)
        group = self._group(inspection, plan)
        self._events.emit(WorkersPlaced(planner, plan, group.workers))
        if is_first or is_recut:
            group.show_places()
        if self._action.scope is Scope.NETWORK:
            return self._diagnose(group)

        group.spawn()
        if is_first:
            group.show_devices()
        if (fitted := self._fit_to_memory(group, planner, plan, tells=is_recut or not self._has_begun)) is not plan:
            plan = fitted  # its workers may hold other layers, and so load other tensors
            attempt = self._current = Attempt(self._job, self._pool, self._events, inspection, plan, source, comparison)
            self._events.emit(WorkersPlaced(planner, plan, group.workers))
        if not (self._has_begun or is_recut):
            check_fit(Machines(self._pool, planner, group.gpu_memory), plan, self._events)
        self._recutter.confirm(planner, plan, group.gpu_memory)
        self._begin(attempt, source, inspection, is_first)
        outcome = attempt.run(group, lambda: self._on_ready(group))
        if other and not (outcome.error or outcome.stopped):
            outcome = self._run_for_comparison(*other, source)
        self._record(outcome, attempt, inspection)

    def _export(self) -> None:
        folder = self._job.run_dir / EXPORT
        self._events.emit(protocol.Phase("Writing the model, a layer at a time"))
        self._pool.spawn(0)
        self._pool.send(protocol.Export(0, self._spec, str(folder)))
        try:
            await_answers(self._pool, protocol.Written, [0], self._spec.timeouts.step, "writing a layer")
        except BaseException:
            self._pool.halt(_LAST_WORDS_SECONDS)  # so that it writes no more
            shutil.rmtree(draft_of(folder), ignore_errors=True)
            raise
        self._accept()

    def _choose_plan(self, inspection: protocol.Inspection) -> tuple[Planner, Plan]:
        planner = Planner(inspection.spec, inspection.profile)
        if self._is_announced:  # hosts are gone
            return planner, self._recutter.plan(planner, inspection)
        return planner, choose_plan(self._pool, self._topology, self._events, planner, inspection, self._is_restart)

    def _fit_to_memory(self, group: WorkerGroup, planner: Planner, plan: Plan, tells: bool) -> Plan:
        """Have the workers stream what they cannot hold. Only now that they have started is a GPU's memory known."""
        fitted, _, notes, lacks = fit_to_memory(Machines(self._pool, planner, group.gpu_memory), plan, planner.measured)
        if lacks:
            raise StagewiseError("\n".join(lacks))
        if fitted is not plan:
            group.replan(fitted)
        if not tells:
            return fitted
        for note in notes:
            self._events.note(note)
        if any(fitted.layers_of(rank) != plan.layers_of(rank) for rank in range(plan.replica_size)):
            if not fitted.is_dealt_out:
                self._events.note("The model is cut elsewhere, to suit the disks:")
                group.show_places()
            if planner.spec.topology.traits.crosses_internet:
                for note in disclose(planner.spec, fitted, planner.profile):
                    self._events.note(note)
        return fitted

    def _group(self, inspection: protocol.Inspection, plan: Plan) -> WorkerGroup:
        return WorkerGroup(self._pool, self._topology, self._events, inspection, plan, self._is_restart)

    def _record(self, outcome: protocol.Outcome, attempt: Attempt, inspection: protocol.Inspection) -> None:
        """Put the outcome into the run's result, and raise if the action did not complete."""
        if self._action.trains:
            self._result.steps, self._result.final_loss = outcome.step, outcome.loss
        if self._action.trains or self._action.scores:
            self._result.monitor = f"{inspection.spec.trainer.monitor_mode} {inspection.spec.trainer.monitor}"
        if best := attempt.best:
            self._result.best_evaluation = best.manifest.get("evaluation")
        if outcome.error:
            raise StagewiseError(outcome.error)
        if outcome.stopped:
            raise Interrupted
        self._result.val_loss = attempt.val_loss

    def _regroup(self) -> bool:
        """Wait for lost hosts. Return whether some are gone for good, so that the model needs another plan."""
        assert self._inspection
        try:
            self._topology.gather(self._pool, is_restart=True)
        except HostsGone as gone:
            self._inspection, self._planned = self._recutter.shrink(gone, self._inspection), None
        return self._planned is None

    def _run_for_comparison(
        self, inspection: protocol.Inspection, plan: Plan, source: ResumeSource
    ) -> protocol.Outcome:
        pool, spec = self._pool, inspection.spec
        self._events.note(
            "The unsplit model would not fit worker 0's memory, so the steps are taken again with "
            f"{spec.trainer.microbatches} micro-batches and this cut:"
        )
        pool.halt(spec.timeouts.shutdown)
        group = self._group(inspection, plan)
        group.show_places()
        group.spawn()
        plan = self._fit_to_memory(group, Planner(spec, inspection.profile), plan, tells=False)
        attempt = self._current = Attempt(self._job, pool, self._events, inspection, plan, source, "kept")
        return attempt.run(group, self._accept)

    def _is_curable(self, fault: Fault) -> bool:
        if self._action.scope in (Scope.NETWORK, Scope.WEIGHTS):  # the fault is the answer, or would come again
            return False
        return not isinstance(fault, HostLost) or self._topology.can_replace(fault)

    def _recover_from(self, fault: Fault) -> None:
        text = f"{fault} Restarting ({self._restarts})."
        self._events.emit(Restarting(str(fault), text))
        self._pool.announce(text)
        for lost in self._pool.halt(self._spec.timeouts.shutdown):
            if not self._topology.can_replace(lost):
                raise lost
        self._is_restart, self._current = True, None

    def _inspect(self, source: ResumeSource) -> protocol.Inspection:
        """Start worker 0, and return what it finds out about the data and the model."""
        spec, trained = with_stored_base(self._spec, source.start, bool(source.checkpoint)), source.description
        if source.checkpoint and trained["seed"] != spec.seed:
            spec = with_seed(spec, trained["seed"])
            self._events.note(f"Using the checkpoint's seed={spec.seed}.")
        self._events.emit(protocol.Phase("Starting worker 0"))
        neighbours = start_early(self._pool, spec, source.start)
        facts = self._provenance.facts | trained.get("facts", {}) | self._going_on.facts
        self._pool.send(protocol.Inspect(0, spec, facts, trained.get("fitted"), source.start))
        doing = "opening the data and checking the model"
        inspection = await_answers(self._pool, protocol.Inspection, [0], spec.timeouts.step, doing)[0]
        if inspection.spec.partition.workers == 1 < spec.partition.workers:  # the model is left uncut
            self._pool.let_exit(neighbours, spec.timeouts.shutdown)
            if self._pool.stop_signal:
                raise Interrupted
            self._pool.reassign({self._pool.host_of(0): (0,)}, 1)
        return inspection

    def _diagnose(self, group: WorkerGroup) -> None:
        try:
            group.spawn()
        except LinksFailed as failed:
            self._events.emit(NetworkChecked(group.workers, failures=failed.failures))
            raise
        group.start(protocol.Diagnose)
        found = group.await_all(protocol.Diagnosis, "measuring the links")
        group.let_exit()
        workers = [
            {**group.workers[rank], "versions": seen.versions, "devices": seen.devices} for rank, seen in found.items()
        ]
        self._events.emit(NetworkChecked(workers, [link for seen in found.values() for link in seen.links]))

    def _announce(self, inspection: protocol.Inspection, plan: Plan) -> None:
        spec, profile = inspection.spec, inspection.profile
        notes = disclose(spec, plan, profile) if spec.topology.traits.crosses_internet else []
        replicas = f"{plan.replicas} replicas, " * (plan.replicas > 1)
        how = f" ({replicas}{spec.backend.kind}, {plan.schedule})" * (plan.workers > 1)
        trained = f", {profile.trained_count:,} of them trainable," * (profile.trained_count < profile.parameter_count)
        self._events.note(
            f"{counted(profile.parameter_count, 'parameter')}{trained} in {counted(len(plan.stages), 'stage')} on "
            f"{counted(plan.workers, 'worker')}{how}; writing to {shown_path(self._job.run_dir)}"
        )
        for note in (*inspection.notes, *notes):
            self._events.note(note)
        for warning in inspection.warnings:
            self._events.warn(warning)
        for caveat in inspection.caveats:
            self._events.emit(protocol.Caveat(caveat))
        self._is_announced = True

    def _begin(self, attempt: Attempt, source: ResumeSource, inspection: protocol.Inspection, is_first: bool) -> None:
        """Record what the run is made from, take over the outputs already written, and say where it starts."""
        if not self._has_begun:
            phase = "Taking checksums of the model's files"
            digests = self._pool.wait_for(lambda: model_digests(inspection, attempt.started_from), phase)
            self._result.model = self._provenance.begin(inspection, digests, source.checkpoint)
            self._result.data = inspection.data_info[DATASETS]
        if not self._has_begun and (note := self._going_on.begin(inspection, attempt.started_from)):
            self._events.note(note)
        checkpoint = source.checkpoint
        if self._has_begun and (progress := self._going_on.progress):
            self._events.note(f"Going on after {progress}.")
        elif checkpoint or (self._is_restart and self._action.trains):
            where = checkpoint and f"step {checkpoint.step} ({shown_path(checkpoint.path)})"
            self._events.note(f"Starting from {where or 'the beginning: there is no checkpoint yet'}.")
        self._has_begun = True
        # A process that dies can print nothing, so the command is logged now.
        if (self._action.trains or self._action.writes_outputs) and self._job.command:
            command = self._recutter.job.resume_command(self._job.run_dir)
            self._events.emit(Detail(f"if this host dies, go on with: {command}"))
        is_resumed_by_hand = is_first and self._action.trains and not self._job.continuing
        trainer, total = inspection.spec.trainer, inspection.total_steps
        if is_resumed_by_hand and checkpoint and (hint := past_the_end(trainer, total, checkpoint)):
            self._events.warn(hint)

    def _how_to_go_on(self) -> tuple[str | None, str | None]:
        """Return the command that resumes the run, and how many outputs are written. Either may be None."""
        # If the takeover is pending, the run was refused, and the checkpoints are the earlier run's.
        if self._result.status == "completed" or not self._inspection or self._takeover.is_pending:
            return None, None
        if (progress := self._going_on.progress) or (self._action.trains and self._folder.newest_first()):
            return self._recutter.job.resume_command(self._job.run_dir), progress
        return None, None
