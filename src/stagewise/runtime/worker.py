"""The life of one worker process: prepare (worker 0 only), connect, work, report, exit."""

import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

import cloudpickle
import torch

from stagewise.config.instantiate import TargetNotFound
from stagewise.config.schema import Spec
from stagewise.config.typed import convert
from stagewise.errors import Fault, StagewiseError
from stagewise.net.connection import Message
from stagewise.planning.costs import Survey
from stagewise.planning.plan import Plan
from stagewise.runtime.allocator import keep_freed_memory
from stagewise.runtime.checkpointing import Checkpointer
from stagewise.runtime.control import Control
from stagewise.runtime.datasets import Datasets
from stagewise.runtime.driver import Driver
from stagewise.runtime.exchange import Exchange
from stagewise.runtime.measure import describe_host, measure_links
from stagewise.runtime.pipeline import Pipeline
from stagewise.runtime.prepare import prepare
from stagewise.runtime.profiling import flops_per_second, profile_layers
from stagewise.runtime.shelf import Shelf
from stagewise.signals import STOP_SIGNALS
from stagewise.tracebacks import describe_exception
from stagewise.transport.link import Link, LinkLost, Site, open_link


def main(connected: socket.socket) -> None:
    control = Control(connected)
    for number in STOP_SIGNALS:
        signal.signal(number, control.report_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        _obey(control)
        return
    except LinkLost as lost:
        traceback.print_exc()
        control.send("link_lost", peer=lost.peer, reason=str(lost))
    except BaseException as error:
        traceback.print_exc()  # in full, for the worker's log
        control.send(
            "error",
            text=str(error) if isinstance(error, StagewiseError) else describe_exception(error),
            before_start=control.rank is None,
            fault=isinstance(error, Fault),
            not_importable=isinstance(error, TargetNotFound),
        )
    # Exiting would make the peers report broken links, and bury the cause.
    threading.Event().wait()


def _obey(control: Control) -> None:
    datasets = link = None
    while (order := control.orders.get())["kind"] != "exit":
        if order["kind"] == "setup":
            _adopt_surroundings(order)
        elif order["kind"] == "prepare":
            spec = convert(Spec, order["spec"])
            datasets = Datasets(spec, order["fitted"])
            control.send("prepared", found=prepare(spec, datasets, order["facts"]))
        else:
            link = _work(control, order, datasets)
    if link:
        link.close()


def _adopt_surroundings(order: Message) -> None:
    """This process was forked from one that may have started long ago, somewhere else."""
    os.environ.clear()
    os.environ.update(order["environment"])
    os.chdir(order["directory"])
    sys.path[:] = [order["directory"], *order["path"]]
    if order["blob"]:
        vars(sys.modules["__main__"]).update(cloudpickle.loads(order["blob"]))


def _work(control: Control, order: Message, datasets: Datasets | None) -> Link:
    spec, plan, rank = convert(Spec, order["spec"]), convert(Plan, order["plan"]), order["to"]
    control.rank = rank
    keep_freed_memory()
    torch.set_num_threads(order["threads"])
    print(f"worker {rank}: layers {', '.join(plan.layers_of(rank))}; {order['threads']} threads; {order['network']}")
    link = _connect(control, order, spec, plan)
    control.send("joined", pid=os.getpid())
    exchange = Exchange(link, control)
    if order["task"] == "doctor":
        control.send("done", links=measure_links(exchange, plan), **describe_host())
    elif order["task"] == "profile":
        links = measure_links(exchange, plan)
        layers = profile_layers(spec, convert(Survey, order["survey"]), plan, lambda: control.send("progress"))
        control.send("done", links=links, layers=layers, flops_per_second=flops_per_second())
    else:
        outcome = _run(control, order, Pipeline(spec, plan, exchange), datasets)
        control.send("done", peak_rss_mb=_peak_rss_mb(), bytes_sent=link.bytes_sent, **outcome)
    return link


def _run(control: Control, order: Message, pipeline: Pipeline, datasets: Datasets | None) -> dict[str, Any]:
    exchange = pipeline.exchange
    shelf = Shelf(control, order["stored"], order["run_dir"])
    checkpointer = Checkpointer(pipeline, shelf, control)
    checkpointer.restore(order["resumed"])
    if pipeline.rank == 0:
        datasets = datasets or Datasets(pipeline.spec, order["fitted"])
    control.send("ready")
    began, waited_before = time.perf_counter(), exchange.seconds_waited
    outcome: dict[str, Any] = {}
    if datasets:
        outcome = Driver(pipeline, checkpointer, control, datasets, order["resumed"], order["run_dir"]).run()
    else:
        pipeline.follow(checkpointer.save)
    checkpointer.wait()
    busy = 1 - (exchange.seconds_waited - waited_before) / (time.perf_counter() - began)
    return {**outcome, "busy_fraction": round(busy, 4)}


def _connect(control: Control, order: Message, spec: Spec, plan: Plan) -> Link:
    site = Site(
        rank=order["to"],
        workers=plan.workers,
        peers=plan.peers_of(order["to"]),
        address=order["address"],
        interface=order["interface"],
        backend=spec.backend,
        timeouts=spec.timeouts,
        board=control,
        key=order["blob"],
        gateways={int(peer): (host, port) for peer, (host, port) in order["gateways"].items()},
    )
    for variable in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = site.interface
    try:
        return open_link(site)
    except RuntimeError as error:
        traceback.print_exc()
        raise LinkLost(site.peers[0], f"backend={spec.backend.kind} could not connect") from error


def _peak_rss_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1)
