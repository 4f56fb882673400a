"""The type of every config key. Defaults and meanings are in conf/config.yaml and the groups' options."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from stagewise.config.actions import ACTIONS, ActionTraits
from stagewise.config.topologies import TOPOLOGIES, TopologyTraits
from stagewise.config.typed import Bounds
from stagewise.errors import StagewiseError

if TYPE_CHECKING:  # mypy cannot read a Literal from a table
    ActionName = str
    TopologyName = str
else:
    ActionName, TopologyName = Literal[*ACTIONS], Literal[*TOPOLOGIES]

Count = Annotated[int, Bounds(1)]
Index = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Positive = Annotated[float, Bounds(0, low_allowed=False)]
FrozenType = Literal["stored", "fp32", "bf16", "int8", "nf4"]
Seconds = Annotated[float, Bounds(0, 1_000_000, low_allowed=False)]
Port = Annotated[int, Bounds(1, 65535)]
PretrainedTask = Literal[
    "causal_lm", "text_classification", "image_classification", "seq2seq_lm", "audio_classification"
]
Node = dict[str, Any]  # {_target_: ..., and its arguments}
_EXACT_MATCH = "stagewise.metrics.ExactMatch"


@dataclass(frozen=True)
class ModelSpec:
    layers: dict[str, Node]
    loss: Node | None  # None: the model computes its own
    reduction: Literal["auto", "mean", "sum", "batch"]
    tie: tuple[tuple[str, ...], ...]
    freeze: tuple[str, ...]
    weights: str | None
    partial_weights: bool
    adamw_lr: Amount | None = None  # read only by conf/optimizer/adamw.yaml
    module: Node | None = None
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    output: str | None = None
    name: str | None = None
    revision: str | None = None
    new_tokens: tuple[str, ...] = ()
    task: PretrainedTask | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    frozen_dtype: FrozenType = "stored"
    offload: Literal["auto", "never", "always"] = "auto"


@dataclass(frozen=True)
class AdapterSpec:
    kind: Literal["none", "lora"] = "none"
    rank: Annotated[int, Bounds(1, 4096)] = 16
    alpha: Positive = 32
    dropout: Annotated[float, Bounds(0, 0.99)] | None = None
    targets: tuple[str, ...] = ()
    also_train: tuple[str, ...] = ()
    weights: str | None = None
    merge: bool = False


DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class GenerateSpec:
    prompt: str | None = None
    system: str | None = None
    max_new_tokens: Count | None = None
    stop: tuple[str, ...] = ()
    temperature: Amount = 0.0
    top_p: Annotated[float, Bounds(0, 1, low_allowed=False)] | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    samples: Annotated[int, Bounds(0, 100)] = 3
    samples_share: Annotated[float, Bounds(0, 1)] | None = 0.1


@dataclass(frozen=True)
class EstimateSpec:
    """The `plan` section of the config: the machines that `action=plan` estimates for."""

    gflops: Positive | None = None
    link_mbit: Positive | None = None
    latency_ms: Amount = 0.0
    disk_mb: Positive | None = None


@dataclass(frozen=True)
class DataSpec:
    train: Node | None
    val: Node | None
    predict: Node | None
    batch_size: Count
    shuffle: bool
    num_workers: Annotated[int, Bounds(0, 256)]
    collate: Node | None
    sampler: Node | None = None
    batch_axis: Annotated[int, Bounds(0, 8)] = 0


class Placement(ABC):
    """Says which worker holds each stage, and how many replicas of that pipeline there are."""

    replicas: int

    @property
    @abstractmethod
    def stage_workers(self) -> tuple[int, ...]:
        """The worker of each stage, in replica 0."""

    @property
    def replica_size(self) -> int:
        return max(self.stage_workers) + 1

    @property
    def workers(self) -> int:
        return self.replica_size * self.replicas


@dataclass(frozen=True)
class PartitionSpec(Placement):
    stages: Annotated[int, Bounds(1, 4096)]
    cuts: tuple[str, ...]
    placement: tuple[Index, ...] | Literal["ushape"] | None
    devices: tuple[str, ...]
    replicas: Annotated[int, Bounds(1, 4096)]
    measure: bool
    memory_gb: Positive | None

    @property
    def stage_count(self) -> int:
        return len(self.cuts) + 1 if self.cuts else self.stages

    @property
    def stage_workers(self) -> tuple[int, ...]:
        if self.placement is None:
            return tuple(range(self.stage_count))
        if self.placement == "ushape":
            return (*range(self.stage_count - 1), 0)
        return self.placement


@dataclass(frozen=True)
class TopologySpec:
    """The `topology` section of the config. The keys with defaults here exist only in some topologies' options."""

    kind: TopologyName
    key_file: str
    port: Port
    allow_other_code: bool
    master: str | None = None
    rank: Index | None = None
    hosts: tuple[str, ...] = ()
    peer_addresses: tuple[str, ...] = ()
    allow_raw_input: bool = False
    python: str | None = None
    sync: tuple[str, ...] = ()
    nodes: Count | None = None
    time: str | None = None
    queue: str | None = None
    account: str | None = None
    memory: str | None = None
    cpus: Count | None = None
    gpus: str | None = None
    setup: tuple[str, ...] = ()
    sbatch_flags: tuple[str, ...] = ()
    srun_flags: tuple[str, ...] = ()
    warn_before: Annotated[int, Bounds(0, 65535)] = 120
    wait: bool = True
    dry_run: bool = False

    @property
    def traits(self) -> TopologyTraits:
        return TOPOLOGIES[self.kind]


@dataclass(frozen=True)
class BackendSpec:
    kind: Literal["rpc", "gloo", "grpc", "nccl"]
    compression: Literal["none", "bf16", "int8"]
    ports: str | None
    device_maps: bool
    bucket_mb: Amount

    @property
    def authenticated(self) -> bool:
        return self.kind == "grpc"

    @property
    def port_range(self) -> range | None:
        if self.ports is None:
            return None
        first, _, last = self.ports.partition("-")
        return range(int(first), int(last or first) + 1)


@dataclass(frozen=True)
class InterfaceSpec:
    kind: Literal["auto", "loopback", "named", "subnet"]
    name: str | tuple[str, ...] | None
    subnet: str | None
    family: Literal["auto", "ipv4", "ipv6"]
    per_host: dict[str, str]
    allow_public: bool


@dataclass(frozen=True)
class TimeoutsSpec:
    join: Seconds
    step: Seconds
    heartbeat: Seconds
    shutdown: Seconds
    rejoin: Annotated[float, Bounds(0, 1_000_000)] | None = None

    @property
    def for_rejoining(self) -> float:
        return self.join if self.rejoin is None else self.rejoin


@dataclass(frozen=True)
class ScheduleSpec:
    kind: Literal["zero_bubble", "1f1b", "gpipe", "interleaved"]
    recompute: bool
    defer_mb: Amount
    chunks: Count
    in_flight: Count | None


@dataclass(frozen=True)
class TrainerSpec:
    steps: Count | None
    epochs: Count | None
    microbatches: Annotated[int, Bounds(1, 4096)]
    clip_norm: Positive | None
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool
    threads: Annotated[int, Bounds(1, 1024)] | None
    eval_every: Index | None
    checkpoint_every: Count | None
    keep_checkpoints: Count
    max_restarts: Index
    resume: str | None
    trace_every: Index | None
    monitor: str = "val_loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    ema: Annotated[float, Bounds(0, 1)] | None = None
    kernels: Literal["auto", "default", "onednn"] = "auto"
    allow_inexact: bool = False
    share_prefixes: bool = True
    chooses_microbatches: bool = False  # the user has left `microbatches` alone. stagewise fills this in

    def total_steps(self, batches_per_epoch: int | None) -> int | None:
        """Return the run's length, unless the epochs of a stream decide it."""
        of_epochs = self.epochs and batches_per_epoch and self.epochs * batches_per_epoch
        return min(filter(None, (self.steps, of_epochs)), default=None)

    def caveat_or_refusal(self, problem: str) -> str:
        """Return a problem that no setting cures as a caveat if `allow_inexact` is set, and else refuse the run."""
        if not self.allow_inexact:
            raise StagewiseError(f"{problem} To run it as it is, add trainer.allow_inexact=true.")
        return problem


@dataclass(frozen=True)
class Spec:
    """A run's whole config, resolved, checked and frozen."""

    seed: Index
    action: ActionName
    model: ModelSpec
    data: DataSpec
    partition: PartitionSpec
    topology: TopologySpec
    backend: BackendSpec
    interface: InterfaceSpec
    timeouts: TimeoutsSpec
    schedule: ScheduleSpec
    optimizer: Node
    lr_scheduler: Node
    trainer: TrainerSpec
    callbacks: dict[str, Node | None]
    metrics: dict[str, Node | None] = dataclasses.field(default_factory=dict)
    objective: Node = dataclasses.field(default_factory=dict)
    from_run: str | None = None
    repeat: str | None = None
    adapter: AdapterSpec = AdapterSpec()
    generate: GenerateSpec = GenerateSpec()
    plan: EstimateSpec = EstimateSpec()
    # The sections that `from_run` takes over, as they were written. stagewise fills this in.
    reusable: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def action_traits(self) -> ActionTraits:
        return ACTIONS[self.action]

    @property
    def main_split(self) -> str | None:
        """The key of `data` that the action runs on."""
        if self.action_traits.generates:
            return "predict"
        return next((split for split in self.action_traits.splits if getattr(self.data, split)), None)

    @property
    def is_supervised(self) -> bool:
        """Whether `model.loss` is what the run minimises, and not an objective of the user's own."""
        return not self.objective

    @property
    def answer_metrics(self) -> dict[str, Node]:
        """The metrics of generated answers, which worker 0 computes."""
        return {name: node for name, node in self.metrics.items() if node and node.get("_target_") == _EXACT_MATCH}

    @property
    def output_metrics(self) -> dict[str, Node]:
        """The metrics of the model's output, which the last stage computes."""
        return {name: node for name, node in self.metrics.items() if node and name not in self.answer_metrics}

    @property
    def keeps_data_home(self) -> bool:
        """Whether no input, label, prompt or generated token may leave worker 0."""
        return self.topology.traits.crosses_internet and not self.topology.allow_raw_input

    def plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
