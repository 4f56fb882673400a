"""Checks that span several keys."""

import ipaddress
import re
from collections.abc import Sequence

from stagewise.config.actions import Scope
from stagewise.config.layers import expand_layers
from stagewise.config.schema import PartitionSpec, Spec
from stagewise.config.topologies import split_destination
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, counted, listing, suggest


def check(spec: Spec) -> None:
    _check_model(spec)
    _check_placement(spec.partition)
    _check_devices(spec.partition)
    _check_replicas(spec)
    _check_backend(spec)
    _check_interface(spec)
    _check_topology(spec)
    _check_action(spec)


def _check_model(spec: Spec) -> None:
    model = spec.model
    sources = [f"model.{key}" for key in ("layers", "module", "name") if getattr(model, key)]
    if len(sources) > 1:
        raise StagewiseError(
            f"{' and '.join(sources)} are both set, but a model has one source. Choose model=huggingface for "
            "model.name; put model.module in a file of its own, as my_conf/model/mine.yaml, and choose model=mine."
        )
    for key in () if model.name else ("task", "config", "revision", "new_tokens"):
        if getattr(model, key):
            raise StagewiseError(f"model.{key} is for model=huggingface. Choose that, or drop the key.")
    if model.module or model.name:
        return  # where these can be cut is known only once they are traced
    if model.keywords or model.output:
        raise StagewiseError("model.keywords and model.output are for model.module, not model.layers. Drop them.")
    check_cuts(spec.partition, [layer.name for layer in expand_layers(model.layers)])


def check_cuts(partition: PartitionSpec, layers: Sequence[str]) -> None:
    key = f"partition.cuts={show(partition.cuts)}"
    for cut in partition.cuts:
        if cut not in layers:
            raise StagewiseError(f"{key}: the model has no layer '{cut}'. {suggest(cut, layers[1:])}")
    if layers[0] in partition.cuts:
        raise StagewiseError(f"{key}: '{layers[0]}' is the first layer. Name the first layer of each later stage.")
    ordered = sorted(set(partition.cuts), key=layers.index)
    if ordered != list(partition.cuts):
        raise StagewiseError(f"{key} is out of order or repeats a layer. Use partition.cuts={show(ordered)}.")
    if partition.stage_count > len(layers):
        raise StagewiseError(
            f"partition.stages={partition.stages} is more than the model's {counted(len(layers), 'layer')} "
            f"({listing(layers)}). Use partition.stages={len(layers)} or fewer."
        )


def _check_placement(partition: PartitionSpec) -> None:
    workers = partition.stage_workers
    key = f"partition.placement={show(partition.placement)}"
    if len(workers) != partition.stage_count:
        fix = "" if partition.cuts else f", or set partition.stages={len(workers)}"
        raise StagewiseError(
            f"{key} places {counted(len(workers), 'stage')}, but the partition has {partition.stage_count}. "
            f"Give one worker for each stage{fix}."
        )
    if workers[0] != 0:
        raise StagewiseError(f"{key} must start with 0: worker 0 reads the data and holds the first stage.")
    if len(set(workers)) != partition.replica_size:
        idle = min(set(range(len(workers))) - set(workers))
        raise StagewiseError(f"{key} gives worker {idle} no stage. Number the workers from 0 with no gap.")


def _check_devices(partition: PartitionSpec) -> None:
    key, stages = f"partition.devices={show(partition.devices)}", partition.stage_count
    for device in partition.devices:
        if not re.fullmatch(r"auto|cpu|(?!auto|cpu)[a-z][a-z_]*(:(0|[1-9][0-9]{0,3}))?", device):
            raise StagewiseError(f"{key}: '{device}' is no device. Give auto, cpu, or an accelerator as cuda or xpu:1.")
    if len(partition.devices) not in (1, stages, stages * partition.replicas):
        more = f", or {stages * partition.replicas}, replica after replica" if partition.replicas > 1 else ""
        raise StagewiseError(
            f"{key} names {counted(len(partition.devices), 'device')}, but the partition has "
            f"{counted(stages, 'stage')}. Give one for all, or one for each stage{more}."
        )


def _check_replicas(spec: Spec) -> None:
    replicas = spec.partition.replicas
    key = f"partition.replicas={replicas}"
    if replicas == 1:
        return
    if spec.keeps_data_home:
        raise StagewiseError(
            f"{key} would send the input and the labels to other hosts, since each replica computes on its own share "
            "of them. If those hosts may see the data, add topology.allow_raw_input=true."
        )
    if replicas > spec.data.batch_size:
        raise StagewiseError(
            f"{key} is more than data.batch_size={spec.data.batch_size}, which the replicas share. "
            f"Use data.batch_size={replicas} or more, or fewer replicas."
        )
    if str(spec.optimizer.get("_target_")).endswith(".SparseAdam"):
        raise StagewiseError(f"{key} makes gradients dense, which SparseAdam cannot take. Use optimizer=adamw.")


def _check_backend(spec: Spec) -> None:
    backend = spec.backend
    if backend.device_maps and backend.kind != "rpc":
        raise StagewiseError(f"backend.device_maps=true does not work with {backend.kind}. Add backend=rpc.")
    if backend.compression != "none" and (backend.device_maps or backend.kind == "nccl"):
        direct = "backend.device_maps=true" if backend.device_maps else "backend=nccl"
        raise StagewiseError(
            f"backend.compression={backend.compression} works on the host, which {direct} bypasses. Drop one of them."
        )
    if spec.topology.traits.crosses_internet and not backend.authenticated:
        raise StagewiseError(
            f"topology={spec.topology.kind} cannot use backend={backend.kind}: it listens on random ports, "
            "cannot cross NAT and has no authentication. Use backend=grpc; or, with all hosts on one private network, "
            "topology=manual."
        )
    if backend.ports is None:
        return
    if backend.kind != "grpc":
        raise StagewiseError(
            f"backend.ports={backend.ports} needs backend=grpc: {backend.kind} listens on random ports."
        )
    ports = backend.port_range if re.fullmatch(r"[0-9]{1,5}(-[0-9]{1,5})?", backend.ports) else None
    if not ports or ports[0] < 1 or ports[-1] > 65535:
        raise StagewiseError(f"backend.ports={backend.ports} is no range of ports. Write it as 53550-53559.")


def _check_interface(spec: Spec) -> None:
    interface = spec.interface
    if interface.kind == "named" and not (interface.name or interface.per_host):
        raise StagewiseError("interface=named needs a name. Add, for example, interface.name=eth0.")
    if interface.kind == "subnet" and not interface.subnet:
        raise StagewiseError("interface=subnet needs a network. Add, for example, interface.subnet=10.1.0.0/16.")
    if interface.subnet:
        try:
            ipaddress.ip_network(interface.subnet, strict=False)
        except ValueError:
            raise StagewiseError(
                f"interface.subnet={interface.subnet} is no network. Write it as 10.1.0.0/16 or fd00::/64."
            ) from None


def _check_topology(spec: Spec) -> None:
    topology, workers = spec.topology, spec.partition.workers
    if topology.traits.typed_on_each_host:
        if topology.master is None or topology.rank is None:
            raise StagewiseError(
                "topology=manual needs topology.master=HOST (where rank 0 runs) and topology.rank=N "
                f"(0 to {workers - 1}, one for each host)."
            )
        if topology.rank >= workers:
            raise StagewiseError(
                f"topology.rank={topology.rank}, but the partition has {counted(workers, 'worker')}. "
                f"Use a rank from 0 to {workers - 1}, or {_growing_to(spec, topology.rank + 1)} on every host."
            )
    if topology.traits.has_scheduler and (topology.nodes or 0) > workers:
        raise StagewiseError(
            f"topology.nodes={topology.nodes} is more than the partition's {counted(workers, 'worker')}. "
            f"Use topology.nodes={workers} or fewer, or {_growing_to(spec, topology.nodes or 0)}."
        )
    if topology.traits.dials_servers and spec.action_traits.scope is not Scope.SERVER:
        _check_cloud(spec)
    if topology.traits.logs_in:
        _check_ssh(spec)


def _growing_to(spec: Spec, workers: int) -> str:
    return f"partition.stages={-(-workers // spec.partition.replicas)}"


def _check_cloud(spec: Spec) -> None:
    if not spec.topology.hosts:
        raise StagewiseError(
            "topology.hosts is empty. Run `stagewise action=serve` on the VM, then add topology.hosts=[ADDRESS]."
        )
    _check_hosts(spec, "VM")


def _check_ssh(spec: Spec) -> None:
    topology = spec.topology
    if not topology.hosts:
        raise StagewiseError("topology.hosts is empty. Name the other machines, as 'topology.hosts=[lab2,me@lab3]'.")
    for host in topology.hosts:
        split_destination(host)
    if topology.python is not None and not (topology.python.isprintable() and topology.python.strip()):
        raise StagewiseError(f"topology.python={topology.python!r} is no path. Write it as '~/venv/bin/python'.")
    _check_hosts(spec, "host")


def _check_hosts(spec: Spec, noun: str) -> None:
    hosts, peers = spec.topology.hosts, spec.topology.peer_addresses
    if len(set(hosts)) != len(hosts):
        raise StagewiseError(
            f"topology.hosts={show(hosts)} names a {noun} twice. Name it once: it can hold many workers."
        )
    if peers and len(peers) != len(hosts):
        raise StagewiseError(f"topology.peer_addresses={show(peers)} needs one address for each of topology.hosts.")


def _check_action(spec: Spec) -> None:
    data, is_trained = spec.data, spec.model.weights or spec.trainer.resume or spec.model.name or spec.adapter.weights
    if "" in spec.generate.stop:
        raise StagewiseError("generate.stop has an empty text, before which every answer would end. Drop that.")
    if spec.action_traits.generates:
        _check_generate(spec)
    if spec.action_traits.needs_trained_model and not is_trained:
        raise StagewiseError(
            f"action={spec.action} needs a trained model. Add from_run=RUN_DIRECTORY; or give the model, and its "
            "weights with trainer.resume=RUN_DIRECTORY or model.weights=PATH."
        )
    if (splits := spec.action_traits.splits) and spec.main_split is None:
        split = splits[-1]
        problem = "data.train is not set" if split == "train" else f"action={spec.action} needs data.{split}"
        raise StagewiseError(f"{problem}. Give it as `{split}: {{_target_: mylib.make_dataset}}`.")
    if spec.action_traits.trains and spec.trainer.eval_every and data.val is None:
        raise StagewiseError(
            f"trainer.eval_every={spec.trainer.eval_every}, but data.val is not set. Set it, or drop eval_every."
        )
    if spec.action_traits.verifies and spec.trainer.resume:
        raise StagewiseError(
            f"action={spec.action} takes a run's first steps, so it cannot resume. "
            f"Give model.weights={spec.trainer.resume} in place of trainer.resume."
        )


def _check_generate(spec: Spec) -> None:
    if spec.generate.prompt is not None and not spec.generate.prompt.strip():
        raise StagewiseError("generate.prompt is empty. Give it some text.")
    if spec.action_traits.scope is Scope.WEIGHTS:
        if not spec.model.name:
            raise StagewiseError(
                f"action={spec.action} is for a run of model=huggingface: add from_run=RUN. A model of your own is in "
                "its run's weights/, with its adapter after adapter.merge=true."
            )
        if spec.generate.prompt is not None:
            raise StagewiseError(f"action={spec.action} answers no prompt. Drop generate.prompt.")
    elif spec.action_traits.converses:
        if not spec.model.name:
            raise StagewiseError(
                f"action={spec.action} is for a language model from transformers. Add from_run=RUN for a run of one, "
                "or model=huggingface model.name=NAME. A model of your own continues a text with action=generate."
            )
        if spec.generate.prompt is not None:
            raise StagewiseError(
                f"action={spec.action} reads its prompts from standard input. Drop generate.prompt, or use "
                "action=generate."
            )
    elif spec.generate.prompt is None and not (spec.data.predict or {}).get("path"):
        raise StagewiseError(
            f"action={spec.action} needs a prompt. Add 'generate.prompt=\"YOUR TEXT\"', or name a file of prompts "
            "with data.path=FILE."
        )
    if spec.partition.replicas > 1:
        raise StagewiseError(f"action={spec.action} cannot use partition.replicas={spec.partition.replicas}. Drop it.")
