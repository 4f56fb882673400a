"""The life of one worker process: inspect (worker 0 only), connect, work, report, exit."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path

import cloudpickle

from stagewise.common.extras import library
from stagewise.common.signals import report_stop_signals
from stagewise.config.instantiate import TargetNotFound
from stagewise.devices.cuda_start import guard_cuda
from stagewise.devices.selection import list_devices
from stagewise.errors import Fault, StagewiseError, shown_path
from stagewise.inspection.job import inspect_job
from stagewise.kernels.choice import choose_kernels
from stagewise.messages import protocol
from stagewise.messages.control import Control
from stagewise.net.channel import Channel
from stagewise.net.silence import PEER_SECONDS, SilenceWatch
from stagewise.planning.device_assignment import DeviceInventory
from stagewise.training.datasets import Datasets
from stagewise.training.stopping import logged_message
from stagewise.transport.link import LinkLost, before_devices
from stagewise.unsplit.exporting import export_model
from stagewise.unsplit.merging import Merge
from stagewise.worker.data_watch import WatchedDatasets
from stagewise.worker.kept_imports import import_kept_code
from stagewise.worker.session import WorkerSession


def main(connected: socket.socket) -> None:
    control = Control(connected)
    report_stop_signals(control.report_signal)
    worker = _Worker(control)
    try:
        worker.obey()
        return
    except LinkLost as lost:
        traceback.print_exc()
        control.send(protocol.LinkBroke(lost.peer, str(lost)))
    except BaseException as error:
        control.send(
            protocol.Failure(
                logged_message(error),
                before_start=not worker.has_started,
                is_fault=isinstance(error, Fault),
                not_importable=isinstance(error, TargetNotFound),
            )
        )
    # Exiting would make the peers report broken links, and bury the cause.
    worker.await_the_end()


class _Worker:
    def __init__(self, control: Control) -> None:
        self.has_started = False
        self._control = control
        self._datasets: Datasets | None = None
        self._session: WorkerSession | None = None

    def obey(self) -> None:
        while not isinstance(order := self._control.orders.get(), protocol.Exit):
            if answer := self._carry_out(order):
                self._control.send(answer)
        if self._session:
            self._session.close()

    def await_the_end(self) -> None:
        """Wait to be killed after a failure. Only the callbacks have anything left to do."""
        while True:
            if isinstance(order := self._control.orders.get(), protocol.Conclude) and self._session:
                self._session.conclude(order)

    def _phase(self, text: str) -> None:
        self._control.send(protocol.Phase(text))

    def _progress(self) -> None:
        self._control.send(protocol.Progress())

    def _tell_of_edit(self, path: str) -> None:
        text = f"{shown_path(Path(path))} has changed since the run began. The run keeps the code that it began with."
        self._control.send(protocol.Warn(text))

    def _inspect(self, order: protocol.Inspect) -> protocol.Inspection:
        before_devices(order.spec.backend.kind)
        self._phase("Opening the data")
        self._datasets = (WatchedDatasets if order.spec.topology.sync else Datasets)(order.spec, order.fitted)
        inspection = inspect_job(order, self._datasets, self._phase)
        if isinstance(self._datasets, WatchedDatasets):
            self._control.send(self._datasets.watch.report())
        return inspection

    def _tell_of_silences(self, channels: Mapping[int, Channel]) -> None:
        watch = SilenceWatch[int](PEER_SECONDS)
        while channels:
            time.sleep(0.5)
            for peer, silence in watch.look({peer: channel.last_heard for peer, channel in channels.items()}).items():
                self._control.send(protocol.LinkSilent(peer, *silence))

    def _carry_out(self, order: protocol.Message) -> protocol.ToCoordinator | None:
        session = self._session
        match order:
            case protocol.Setup():
                _adopt_surroundings(order, self._tell_of_edit)
                return None
            case protocol.Preload():
                _preload(order)
                return None
            case protocol.Inspect():
                return self._inspect(order)
            case protocol.ListDevices():
                before_devices(order.backend)
                inventory = list_devices() if order.wants_devices else DeviceInventory()
                return protocol.DevicesListed(inventory, choose_kernels(order.kernels, order.precision))
            case protocol.Connect():
                self.has_started = True
                self._session = WorkerSession(self._control, order)
                threading.Thread(target=self._tell_of_silences, args=(self._session.pinging,), daemon=True).start()
                return protocol.Connected(os.getpid(), self._session.link_warning)
            case protocol.Diagnose() if session:
                return session.diagnose()
            case protocol.MeasureLayers() if session:
                return session.measure_layers(order.profile)
            case protocol.RunAction() if session:
                return session.run_action(order, self._datasets)
            case protocol.Export():
                export_model(order.spec, Path(order.folder), self._control.send)
                return protocol.Written()
            case protocol.Merge():
                merge = Merge(order.model, order.profile.layers, order.stored, order.profile.behaviour.changed)
                merge.write_weights(Path(order.folder), order.description, self._progress)
                return protocol.Written()
            case protocol.Conclude() if session:
                session.conclude(order)
                return None
            case _:
                return protocol.rejection(protocol.out_of_place(order))


def _preload(order: protocol.Preload) -> None:
    before_devices(order.backend)  # importing PEFT may start CUDA
    gc.disable()  # collecting would take a fifth of the time
    with contextlib.suppress(StagewiseError):  # whatever needs a missing library reports it
        for name in order.libraries:
            library(name)
    gc.freeze()
    gc.enable()


def _adopt_surroundings(order: protocol.Setup, on_edit: Callable[[str], None]) -> None:
    """Adopt the run's environment, directory and imports. The process that forked this one may have had others."""
    os.environ.clear()
    os.environ.update(order.environment)
    if sys.platform == "darwin":  # asking macOS for proxies would crash a child that this process forks
        for scheme, address in (urllib.request.getproxies() or {"no": "*"}).items():
            os.environ.setdefault(f"{scheme}_proxy", address)
    os.chdir(order.directory)
    sys.path[:] = [order.directory, *order.path]
    guard_cuda()
    import_kept_code(on_edit)
    if order.blob:
        vars(sys.modules["__main__"]).update(cloudpickle.loads(order.blob))
