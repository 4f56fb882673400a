"""Gives each stage a device, from what its worker can see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stagewise.config.schema import Spec
from stagewise.config.typed import show
from stagewise.errors import StagewiseError, listing
from stagewise.planning.plan import Plan


@dataclass(frozen=True)
class Gpu:
    identity: str  # the same for all workers that see this GPU, under whatever number
    name: str
    memory: int  # 0 where the device does not say
    is_usable: bool = True  # this torch has kernels for it


@dataclass(frozen=True)
class DeviceInventory:
    """The devices that one worker sees, after CUDA_VISIBLE_DEVICES and Slurm's binding."""

    gpus: tuple[Gpu, ...] = ()
    kind: str = "cuda"  # torch's name for its accelerator; a build knows only one
    nccl: bool = False
    hint: str = ""  # why it may see less than its host has
    trouble: str = ""  # its host has a GPU that this torch cannot use: why, and the fix

    @property
    def devices(self) -> dict[str, Gpu]:
        return {f"{self.kind}:{number}": gpu for number, gpu in enumerate(self.gpus) if gpu.is_usable}

    @property
    def suits_auto(self) -> bool:
        """Whether `auto` may use these devices. Metal must be named: it has no float64, and shares the CPU's memory."""
        return bool(self.devices) and self.kind != "mps"

    @property
    def why_no_more(self) -> str:
        """The reason why the worker sees no more devices, in parentheses for the end of a sentence, or ""."""
        return f" ({reason})" if (reason := self.trouble or self.hint) else ""


def sole_gpu(devices: Sequence[str]) -> str | None:
    """Return the CUDA device that holds all of a worker's stages, or None if no single one does."""
    return devices[0] if len(set(devices)) == 1 and devices[0].startswith("cuda") else None


def assign_devices(
    spec: Spec, plan: Plan, inventories: Sequence[DeviceInventory], names: Sequence[str]
) -> list[list[str]]:
    """Return, for each worker, the device of each of its stages. `names` are the workers' names in messages."""
    wishes = [_wishes(spec, plan, rank) for rank in range(plan.workers)]
    users: dict[str, int] = {gpu.identity: 0 for inventory in inventories for gpu in inventory.gpus}
    for wanted, inventory, name in zip(wishes, inventories, names, strict=True):
        _refuse_missing(spec, wanted, inventory, name)
        for device in inventory.devices.keys() & set(wanted):
            users[inventory.devices[device].identity] += 1
    devices = [_fulfil(wanted, inventory, users) for wanted, inventory in zip(wishes, inventories, strict=True)]
    if spec.backend.kind == "nccl":
        _check_nccl(devices, inventories, names)
    if spec.backend.device_maps:
        _check_device_maps(plan, devices)
    return devices


def _wishes(spec: Spec, plan: Plan, rank: int) -> list[str]:
    given, count = spec.partition.devices, spec.partition.stage_count
    # An interleaved schedule deals out more stages than the user counted, and they follow their worker.
    numbers = [stage.index if len(plan.stages) == count else stage.worker for stage in plan.stages_of(rank)]
    return [given[(rank // plan.replica_size * count + number) % len(given)] for number in numbers]


def _refuse_missing(spec: Spec, wanted: Sequence[str], inventory: DeviceInventory, name: str) -> None:
    known = {"auto", "cpu", *inventory.devices, *[inventory.kind] * bool(inventory.devices)}
    if missing := [device for device in wanted if device not in known]:
        existing = ["cpu", *(f"{device} ({gpu.name})" for device, gpu in inventory.devices.items())]
        raise StagewiseError(
            f"partition.devices={show(spec.partition.devices)}: {name} has no {missing[0]}. "
            f"It has: {listing(existing)}{inventory.why_no_more}. Name one of those, or use partition.devices=auto."
        )
    if spec.topology.gpus not in (None, "", "0") and "auto" in wanted and not inventory.devices:
        raise StagewiseError(
            f"topology.gpus={spec.topology.gpus}, but {name} sees no GPU that it can use{inventory.why_no_more}. "
            "Mend that, or drop topology.gpus to train on the CPU."
        )


def _fulfil(wanted: list[str], inventory: DeviceInventory, users: dict[str, int]) -> list[str]:
    """Resolve `auto` to an unused GPU, else the CPU, and a kind with no number, as `cuda`, to the least used one."""
    is_named = inventory.kind in wanted
    if not (is_named or ("auto" in wanted and inventory.suits_auto)):
        return ["cpu" if device == "auto" else device for device in wanted]
    best, gpu = min(inventory.devices.items(), key=lambda pair: users[pair[1].identity])
    if users[gpu.identity] and not is_named:
        best = "cpu"
    else:
        users[gpu.identity] += 1
    return [best if device in ("auto", inventory.kind) else device for device in wanted]


def _check_nccl(devices: Sequence[Sequence[str]], inventories: Sequence[DeviceInventory], names: Sequence[str]) -> None:
    owners: dict[str, str] = {}
    for assigned, inventory, name in zip(devices, inventories, names, strict=True):
        if not inventory.devices or inventory.kind != "cuda":
            problem = f"{name} sees no CUDA device{inventory.why_no_more}"
        elif not inventory.nccl:
            problem = f"the torch of {name} was built without NCCL"
        elif not sole_gpu(assigned):
            problem = f"{name} would use {listing(dict.fromkeys(assigned))}"
        elif (owner := owners.setdefault(inventory.devices[assigned[0]].identity, name)) != name:
            problem = f"{owner} and {name} would share one"
        else:
            continue
        raise StagewiseError(
            f"backend=nccl needs one GPU for each worker, but {problem}. "
            "Use backend=grpc, the default, which takes any mix of devices."
        )


def _check_device_maps(plan: Plan, devices: Sequence[Sequence[str]]) -> None:
    if not any(sole_gpu(devices[one]) and sole_gpu(devices[other]) for one, other in plan.links()):
        raise StagewiseError(
            "backend.device_maps=true needs two neighbouring workers with a CUDA device each, but the workers have "
            f"{listing(map(show, devices))}. Drop it: tensors then pass through the host, from any device."
        )


def gpu_memory(devices: Sequence[Sequence[str]], inventories: Sequence[DeviceInventory]) -> Mapping[int, float]:
    """Return the GPU bytes of each worker whose stages are all on GPUs. Workers that share a GPU split it evenly."""
    used = [
        {inventory.devices.get(device) for device in names}
        for names, inventory in zip(devices, inventories, strict=True)
    ]
    return {
        rank: sum(gpu.memory / sum(gpu in others for others in used) for gpu in gpus if gpu)
        for rank, gpus in enumerate(used)
        if all(gpu and gpu.memory for gpu in gpus)
    }
