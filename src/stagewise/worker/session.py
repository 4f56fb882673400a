"""A worker that is connected to its peers, and what it can be told to do."""

import contextlib
import dataclasses
import importlib
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from stagewise.common.tracebacks import describe_exception
from stagewise.config.instantiate import check_imports
from stagewise.devices.allocator import keep_freed_memory
from stagewise.devices.selection import is_out_of_memory, out_of_memory_advice, take_devices
from stagewise.errors import StagewiseError, listing
from stagewise.inspection.profiling.conversion import conversion_seconds
from stagewise.inspection.profiling.layers import measure_layers
from stagewise.inspection.profiling.links import diagnose, measure_links
from stagewise.inspection.profiling.speed import flops_per_second
from stagewise.kernels.products import use_kernels
from stagewise.llm.packed_chats import PackedChats
from stagewise.messages import protocol
from stagewise.messages.control import Control, Stopped
from stagewise.pipeline.commands import Command, CommandKind
from stagewise.pipeline.exchange import Exchange
from stagewise.pipeline.timeline import Timeline
from stagewise.planning.costs import ModelProfile
from stagewise.training.callbacks import CallbackList
from stagewise.training.checkpoint.checkpointer import Checkpointer
from stagewise.training.checkpoint.tensor_store import TensorStore
from stagewise.training.context import ActionContext
from stagewise.training.datasets import Datasets
from stagewise.training.engine import Engine
from stagewise.training.objective import Objective, Supervised, open_objective
from stagewise.training.weight_samples import WorkerSamples
from stagewise.transport.link import Link, LinkLost, LinkSettings, open_link
from stagewise.worker.own_code import fingerprints

_STUCK_SECONDS = 2.0


class WorkerSession:
    """Holds a worker's devices and links, from the coordinator's `Connect` until the worker exits."""

    def __init__(self, control: Control, order: protocol.Connect) -> None:
        self._control, self._spec, self._plan, self._rank = control, order.spec, order.plan, order.rank
        self._model = order.model
        self._callbacks: CallbackList | None = None
        keep_freed_memory()
        torch.set_num_threads(order.threads)
        use_kernels(order.kernels.onednn, order.kernels.upcasts, order.kernels.blocked)
        self._device_names = order.devices[self._rank]
        self._devices = take_devices(self._device_names)
        print(
            f"worker {self._rank}: layers {', '.join(self._plan.layers_of(self._rank))}; {listing(self._devices)}; "
            f"{order.threads} threads; interface {order.interface} ({order.address}), chosen by {order.reason}"
        )
        link = self._connect(order)
        self.link_warning, self.pinging = link.warning, link.pinging
        self._exchange = Exchange(link, control, Timeline(self._devices))
        self._concluding = threading.Lock()
        control.interrupt = self._interrupt

    def run_action(self, order: protocol.RunAction, datasets: Datasets | None) -> protocol.Done:
        """Build and load this worker's layers. Then lead the action on worker 0, or follow its commands elsewhere."""
        with self._advising_on_memory():
            tensors = TensorStore(self._control, order.stored, order.run_dir)
            objective = self._open_objective()
            engine = Engine(
                self._spec,
                self._model,
                self._plan,
                objective,
                self._devices,
                self._exchange,
                self._control,
                tensors,
                order.fingerprints,
            )
            checkpointer = Checkpointer(engine, tensors, self._control)
            checkpointer.restore(order.resumed)
            if self._spec.action_traits.generates:  # so that loading does not count as the first answer's time
                self._exchange.total("ready", range(self._plan.workers), None)
            samples = WorkerSamples(engine) if self._spec.action_traits.verifies else None
            context = (
                self._context(order, engine, objective, checkpointer, datasets, samples) if self._rank == 0 else None
            )
            self._control.send(protocol.Ready(self._own_code() if order.compare_code else {}))
            engine.pipeline.start_clock()
            outcome = protocol.Outcome()
            if context:
                outcome = self._lead(context)
            else:
                sending = {CommandKind.SAMPLE: samples.send} if samples else {}
                engine.follow({CommandKind.SAVE: checkpointer.save, **sending})
            checkpointer.wait()
            read = {"bytes_fetched": tensors.bytes_fetched, "bytes_streamed": engine.frozen.streamed.window.bytes_read}
            read["bytes_spilled"] = engine.pipeline.spill.bytes_written if engine.pipeline.spill else 0
            return protocol.Done(engine.pipeline.figures() | read, outcome)

    def _open_objective(self) -> Objective:
        objective = open_objective(self._spec, self._model, PackedChats if self._model.packed else Supervised)
        objective.plan = self._plan
        return objective

    def _context(
        self,
        order: protocol.RunAction,
        engine: Engine,
        objective: Objective,
        checkpointer: Checkpointer,
        datasets: Datasets | None,
        samples: WorkerSamples | None,
    ) -> ActionContext:
        assert order.run_dir
        run_dir, state = Path(order.run_dir), order.resumed or protocol.TrainingState()
        if not datasets:  # this is a restart, and the hub may have a newer commit by now
            model = dataclasses.replace(self._spec.model, revision=self._model.revision)
            datasets = Datasets(dataclasses.replace(self._spec, model=model), order.fitted)
        self._callbacks = CallbackList(self._spec, run_dir, state, self._control)
        self._callbacks.start(saves=self._spec.action_traits.trains)
        return ActionContext(
            engine, objective, checkpointer, self._callbacks, self._control, datasets, state, run_dir, samples, order
        )

    def _lead(self, context: ActionContext) -> protocol.Outcome:
        try:
            context.engine.begin(context.datasets, context.state.step)
            outcome = importlib.import_module(f"stagewise.worker.actions.{self._spec.action}").run(context)
        except Stopped as why:
            if str(why):
                self._control.send(protocol.Failing(str(why), why.culprit))
            outcome = protocol.Outcome(stopped=True, error=str(why) or None)
        context.engine.commands.issue(Command(CommandKind.FINISH))
        return outcome

    def _own_code(self) -> dict[str, str]:
        if self._rank == 0:
            check_imports(self._spec)  # so that its fingerprints cover the other workers' layers too
        return fingerprints(self._spec)

    def conclude(self, order: protocol.Conclude) -> None:
        """End the callbacks, once the results are written or the run has failed. Only the first call does anything."""
        if self._concluding.acquire(blocking=False):
            if self._callbacks:
                self._callbacks.end(order.status)
            self._control.send(protocol.Concluded())

    def _interrupt(self, order: protocol.Conclude) -> None:
        """Wake the main thread, where callbacks expect to run. A timer concludes if it is stuck, as in a collective."""
        self._exchange.link.give_up()
        stand_in = threading.Timer(_STUCK_SECONDS, self.conclude, [order])
        stand_in.daemon = True
        stand_in.start()

    def diagnose(self) -> protocol.Diagnosis:
        return diagnose(self._exchange, self._plan, self._device_names)

    def measure_layers(self, profile: ModelProfile) -> protocol.LayersMeasured:
        with self._advising_on_memory():
            links, device = measure_links(self._exchange, self._plan), self._devices[0]
            layers = measure_layers(
                self._spec, self._model, profile, self._plan, device, lambda: self._control.send(protocol.Progress())
            )
            conversion = conversion_seconds(profile, device, torch.float32)
            return protocol.LayersMeasured(links, layers, flops_per_second(device), conversion)

    def close(self) -> None:
        self._exchange.link.close()

    @contextlib.contextmanager
    def _advising_on_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, StagewiseError) or not is_out_of_memory(error):
                raise
            advice = out_of_memory_advice((stage.index for stage in self._plan.stages_of(self._rank)), self._devices)
            raise StagewiseError(f"{describe_exception(error)}\n{advice}") from error

    def _connect(self, order: protocol.Connect) -> Link:
        pairs = self._plan.connections() if self._spec.backend.authenticated else self._plan.links()
        settings = LinkSettings(
            rank=self._rank,
            workers=self._plan.workers,
            peers=[sum(pair) - self._rank for pair in pairs if self._rank in pair],
            address=order.address,
            interface=order.interface,
            backend=self._spec.backend,
            timeouts=self._spec.timeouts,
            store=self._control,
            key=order.blob,
            gateways=order.gateways,
            devices=order.devices,
            neighbours=order.neighbours,
        )
        try:
            return open_link(settings)
        except RuntimeError as error:
            traceback.print_exc()
            raise LinkLost(settings.peers[0], f"backend={self._spec.backend.kind} could not connect") from error
