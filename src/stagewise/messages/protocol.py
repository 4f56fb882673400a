"""Every control message between the coordinator, the agents and the workers.

    coordinator --ToAgent--> agent      coordinator --ToWorker--> agent --> worker
    coordinator <--ToCoordinator-- agent <-- worker

wire.py has their bytes. Activations and gradients are no control messages: see transport/codec.py.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, dataclass_transform

from stagewise.config.schema import Index, InterfaceSpec, Spec
from stagewise.net.channel import ChannelClosed
from stagewise.net.interfaces import InterfaceChoice
from stagewise.net.tcp import CONNECT_SECONDS
from stagewise.planning.costs import ModelProfile
from stagewise.planning.device_assignment import DeviceInventory, Gpu
from stagewise.planning.plan import Plan
from stagewise.planning.simulation import Times
from stagewise.storage.checkpoints import DEFAULT_MONITOR
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.tensor_files import StoredTensor

KINDS: dict[str, type["Message"]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """The base of all messages. A subclass becomes a frozen dataclass, and its name its kind on the wire."""

    def __init_subclass__(cls, sent: bool = True) -> None:
        """Register the subclass, unless it only groups others and so has `sent=False`."""
        dataclass(frozen=True)(cls)
        if sent:
            KINDS[kind_of(cls)] = cls


def kind_of(kind: type) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()


class ToAgent(Message, sent=False):
    """An order of the coordinator to a host's agent."""


class ToWorker(Message, sent=False):
    """An order of the coordinator, which an agent passes on to the worker `rank`."""

    rank: Index


class ToCoordinator(Message, sent=False):
    """A message from a worker, whose agent fills `rank` in, or from the agent itself, which leaves it out."""

    rank: Index | None = field(default=None, kw_only=True)


class Answer(ToCoordinator, sent=False):
    """A message that the coordinator keeps until it collects the answers of its class."""


class Request(ToCoordinator, sent=False):
    """A message after which the worker waits for a `Reply` with the same number."""

    number: int = field(default=0, kw_only=True)


class Report(ToCoordinator, sent=False):
    """News for the user. The coordinator passes it on as an event, and counts it as progress."""


# What several messages carry.

# For action=verify, where a plain loop would not fit: keep the results for another cut, or compare with those kept.
Comparison = Literal["keep", "kept"]


@dataclass(frozen=True)
class HostInfo:
    name: str
    cores: int
    memory: int
    threads: int | None = None  # for each worker, where OMP_NUM_THREADS or a scheduler says so
    machine: str = ""  # the same for containers and namespaces on one computer
    cpus: tuple[int, ...] = ()  # of that computer, which it may run on
    machine_cores: int = 0  # `cores`, but for a cgroup's limit


@dataclass(frozen=True)
class Kernels:
    """How a host's CPU computes matrix products."""

    onednn: bool = False  # for fp32, in place of torch's default
    upcasts: bool = False  # it computes in fp32 where trainer.precision asks for 16 bits
    blocked: bool = False  # kernels/blocked.c multiplies the compact frozen weights


@dataclass(frozen=True)
class TrainingState:
    """All that a checkpoint holds of a run besides tensors. The fields are keys of its manifest."""

    step: int = 0
    loss: float | None = None
    val_loss: float | None = None  # of this step, if it was evaluated
    best_val_loss: float | None = None
    epoch: int = 0
    offset: int = 0
    schedule_state: Any = None
    optimizer_values: dict[str, Any] = field(default_factory=dict)
    loss_scale: list[Any] | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None  # this step's line of metrics.jsonl, if it was evaluated
    monitor: str = DEFAULT_MONITOR  # trainer.monitor_mode and trainer.monitor
    score: float | None = None  # as `Checkpoint.score`
    best_score: float | None = None
    saved_for_evaluation: bool = False  # the optimizer's `eval` was called first


@dataclass(frozen=True)
class Outcome:
    """How an action ended on worker 0, with the workers still sound."""

    stopped: bool = False  # before its end
    error: str | None = None
    step: int = 0
    loss: float | None = None


@dataclass(frozen=True)
class LinkMeasurement:
    """The speed of the link between two workers. The last two are what a message takes from each end's computing."""

    workers: tuple[int, int]
    round_trip_seconds: float
    bytes_per_second: float
    seconds_a_message: float
    seconds_a_byte: float


@dataclass(frozen=True)
class LayerMeasurement:
    times: Times
    activation_bytes: int


# Between hosts that meet. The host that dials says hello, and hears `Welcome` or `End`.


class Hello(Message):
    """A dialing host's greeting. Other releases read `version`, `token` and `rank`, so those must not change."""

    version: str
    identity: str  # the same each time that this process dials
    host: HostInfo
    heartbeat: float
    token: str = ""  # this and the rest are for rank 0, from a host that wants to join its run
    rank: Index | None = None
    config: dict[str, str] = field(default_factory=dict)
    dialed: str = ""
    source: str = ""


class OtherVersion(Message, sent=False):
    """What `unpack` makes of any greeting of another release, whose other fields may be anything."""

    version: str
    token: str | None
    rank: Index | None


class Welcome(Message):
    host: HostInfo


class End(ToAgent):
    """The run is over for this host, or it is turned away."""

    status: str
    error: str | None


# On a host that was reached over ssh.


class Serve(ToAgent):
    """The first message. `blob` is the run's key, which only ssh may carry."""

    interface: InterfaceSpec
    heartbeat: float
    wants_gpus: bool
    blob: bytes = field(repr=False)


class Serving(Message):
    """The agent has started. ssh came from `client`, and arrived at `address`, which is on `interface`, if on any."""

    host: HostInfo
    gpus: Index
    address: str
    interface: str
    client: str


class OpenTunnels(ToAgent):
    """This host's workers will reach these peers inside ssh."""

    peers: list[int]


class TunnelsOpen(Answer):
    ports: dict[int, int]


# Starting and stopping workers.


class Spawn(ToAgent):
    rank: Index


class Setup(ToWorker):
    """The agent's own first message to a worker, which was forked from a process that may be old."""

    environment: dict[str, str]
    directory: str
    path: list[str]
    blob: bytes = field(repr=False)  # the classes of the user's notebook; it never leaves its host


class Exit(ToWorker):
    """The work is done."""


class Exited(ToCoordinator):
    """A worker's process has ended or frozen. `how` completes a sentence that starts with the worker's name."""

    how: str


class Halt(ToAgent):
    """Kill all workers."""

    number: int


class Halted(ToCoordinator):
    """The answer to the `Halt` of this number. Nothing more comes from those workers."""

    number: int


class Announce(ToAgent):
    """A line for the terminal of a host that is not worker 0's."""

    text: str


# Choosing addresses and checking links.


class ChooseInterface(ToAgent):
    """Choose a network interface. `toward` is an address whose route shows which."""

    toward: str | None
    local_run: bool


class InterfaceChosen(Answer):
    """The interface that a host chose, with its own `interface.family` and `interface.allow_public`."""

    choice: InterfaceChoice
    family: str
    allow_public: bool


class Listen(ToAgent):
    """Open the first free one of `ports` for the peers' probes. With `watch`, those stay open as heartbeats."""

    address: str
    ports: list[int]
    watch: bool


class Listening(Answer):
    port: int


class Probe(ToAgent):
    """Dial these peers, each at an address and a port."""

    targets: dict[int, tuple[str, int]]
    watch: bool
    seconds: float = CONNECT_SECONDS


class Probed(Answer):
    """The cause, for each peer that cannot be reached."""

    failures: dict[int, str]


class StopListening(ToAgent):
    """All probes have been made."""


class MeasureDisk(ToAgent):
    """Look at the disk that frozen weights would be streamed from."""


class DiskMeasured(Answer):
    """`kept` is the size of the converted weights that are in `folder` already."""

    folder: str
    free: int
    kept: int
    bytes_per_second: float


# A worker's life, in order.


class Inspect(ToWorker):
    """Worker 0 opens the data and looks at the model. The last three are inherited from a trained model."""

    spec: Spec
    data_info: dict[str, Any]
    fitted: Any
    start: dict[str, Any] = field(default_factory=dict)  # the stored description of the weights to start from


class DataOpened(Answer):
    """What the data touched among the files of `topology.sync`, by real paths. Worker 0 says it before `Inspection`."""

    files: list[str]
    listed: list[str]  # folders
    sampled_suffixes: list[str]  # of the files that were opened only for a sample, so more of their kind may follow


class Inspection(Answer):
    spec: Spec  # with what it takes from the data filled in, and the settings that make the run exact
    model: ResolvedModel
    profile: ModelProfile
    total_steps: int | None
    data_info: dict[str, Any]
    fitted: Any
    flops_per_second: float | None
    notes: list[str]
    warnings: list[str]
    caveats: list[str]
    gpu: Gpu | None = None  # what `flops_per_second` was measured on, if not on the CPU
    conversion_seconds: dict[str, float] = field(default_factory=dict)  # there, for an entry in each frozen format


class Preload(ToWorker):
    """Import these libraries now, so that they are there once worker 0 has inspected the job."""

    backend: str
    libraries: tuple[str, ...]


class ListDevices(ToWorker):
    """List your devices. Without `wants_devices` the worker does not look, since that starts CUDA."""

    backend: str
    wants_devices: bool
    kernels: str  # this and the next are keys of `trainer`
    precision: str


class DevicesListed(Answer):
    inventory: DeviceInventory
    kernels: Kernels


class Connect(ToWorker):
    """Take your devices, and open the links to your peers."""

    spec: Spec
    model: ResolvedModel
    plan: Plan
    threads: int
    kernels: Kernels
    devices: list[list[str]]  # of each worker's stages
    address: str
    interface: str
    reason: str  # why that interface
    gateways: dict[int, tuple[str, int]]  # peers that are not dialled at their own address; port 0 is their own
    neighbours: list[int] = field(default_factory=list)  # the workers on the same machine
    blob: bytes = field(default=b"", repr=False)  # the key; the agent adds it, so it never crosses the network


class Connected(Answer):
    pid: int
    warning: str | None


class Diagnose(ToWorker):
    """For `action=doctor`: measure your links."""


class Diagnosis(Answer):
    links: list[LinkMeasurement]
    versions: str
    devices: str


class MeasureLayers(ToWorker):
    profile: ModelProfile


class LayersMeasured(Answer):
    """A worker's measurements of its links and of each layer. A layer that could not be tried has None."""

    links: list[LinkMeasurement]
    layers: list[LayerMeasurement | None]
    flops_per_second: float
    conversion_seconds: dict[str, float]  # for an entry in each format of the frozen weights


class RunAction(ToWorker):
    """Build your layers, load them, and carry out the action."""

    stored: dict[str, StoredTensor]  # the only tensors that this worker may read
    resumed: TrainingState | None
    compare_code: bool
    fitted: Any
    run_dir: str | None  # only on the coordinator's host
    comparison: Comparison | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # of the data; only for worker 0, as is `fitted`
    fingerprints: dict[str, str] = field(default_factory=dict)  # that frozen weights must have


class Ready(Answer):
    """The layers are built. `code` has a fingerprint for each of the user's modules."""

    code: dict[str, str]


class Done(Answer):
    """The action is over. `figures` are the worker's entry in summary.json."""

    figures: dict[str, Any]
    outcome: Outcome


class Merge(ToWorker):
    """Worker 0 writes the model, with its adapter added in, into `folder`."""

    model: ResolvedModel
    profile: ModelProfile
    stored: dict[str, StoredTensor]
    description: dict[str, Any]
    folder: str


class Export(ToWorker):
    """Worker 0 writes the model that the spec names into `folder`, for other programs."""

    spec: Spec
    folder: str


class Written(Answer):
    """The model is in its folder."""


class Conclude(ToWorker):
    """The results are written, so worker 0 can tell the callbacks. With `at_once`, it gives up what it is doing."""

    status: str
    at_once: bool = False


class Concluded(Answer):
    """The callbacks have ended."""


# While workers work.


class Stop(ToWorker):
    """Finish the step, save, and end the action."""


class Turn(ToWorker):
    """Answer this conversation of action=chat. One with no messages ends the action."""

    number: int
    messages: list[dict[str, str]]


class Answered(Answer):
    """Worker 0 is ready for the next turn. It has answered the last one, or gives the reason why it could not."""

    text: str = ""
    refusal: str | None = None


class Where(ToWorker):
    """Say what you are doing. The coordinator asks this of a worker that is late."""


class Here(Answer):
    """The worker waits for a peer, or is busy in these lines of the user's code."""

    waiting_for: int | None
    frames: str


class Post(Request):
    """Put a value into the store in which backends leave their addresses. The reply has the value that stands."""

    key: str
    blob: bytes


class LookUp(Request):
    """Read a value from the backends' store. The reply comes once the key has been posted."""

    key: str


class ReadTensor(Request):
    name: str
    offset: Index


class WriteFile(Request):
    step: Index
    name: str
    last: bool
    blob: bytes = field(repr=False)


class Reply(ToWorker):
    number: int
    blob: bytes = field(default=b"", repr=False)


class Saved(ToCoordinator):
    """A worker's files of a checkpoint are written. Only worker 0 sends `state`."""

    step: Index
    files: dict[str, dict[str, Any]]
    optimizer_values: dict[str, Any]
    state: TrainingState | None
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the frozen weights that it has left out


class Checkpointed(ToWorker):
    path: str


# News and troubles.


class Progress(Report):
    """Only a sign of life, in long work that has nothing else to tell."""


class Note(Report):
    text: str


class Warn(Report):
    """A warning. With `once`, it is not shown again if it comes again."""

    text: str
    once: bool = True


class Caveat(Report):
    """A warning that the run may learn something else than plain PyTorch would. The summary keeps it."""

    text: str


class Phase(Report):
    """What is going on before the first step, for a user who waits."""

    text: str


class Streamed(Report):
    """The next piece of an answer, for the terminal."""

    text: str


class StepDone(Report):
    """A step's line of metrics.jsonl."""

    record: dict[str, Any]


class Evaluated(Report):
    """An evaluation's line of metrics.jsonl."""

    record: dict[str, Any]


class Sampled(Report):
    """The lines of samples.jsonl for one step."""

    samples: list[dict[str, Any]]


class Traced(Report):
    """What one worker did in a timed step. `timeline` has the fields of `report.steps.WorkerStep`."""

    step: int
    timeline: dict[str, Any]
    figures: dict[str, Any]


class Output(ToCoordinator):
    """What a worker has printed."""

    blob: bytes


class Signal(ToCoordinator):
    """A worker, or the process of another host, got a signal to stop."""

    name: str


class LinkBroke(ToCoordinator):
    peer: int
    reason: str


class LinkSilent(ToCoordinator):
    """Nothing has come from a peer for this long. With `is_over`, it is heard again."""

    peer: int
    seconds: float
    is_over: bool


class Failure(ToCoordinator):
    text: str
    before_start: bool = False  # so the text needs no worker's name
    is_fault: bool = False  # a restart may cure it
    not_importable: bool = False


class Failing(ToCoordinator):
    """An error ends the run, but worker 0 has all workers save first. `culprit` is the worker that had it."""

    text: str
    culprit: Index | None


class ProtocolError(ChannelClosed):
    """A message that is unknown, malformed or out of place. No restart cures that, and its channel is given up."""


def out_of_place(message: object) -> ProtocolError:
    return ProtocolError(f"it sent a '{kind_of(type(message))}' message, which has no place here")


def rejection(error: ProtocolError, sender: str = "the coordinator") -> Failure:
    return Failure(f"{sender} cannot be understood: {error}. Install the same stagewise on every host.")
