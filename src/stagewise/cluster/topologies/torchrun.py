"""topology=torchrun: each process that torchrun starts is one worker."""

import os

from stagewise.cluster.job import Job
from stagewise.cluster.rendezvous.base import Rendezvous, check_process_count, derived_ports
from stagewise.cluster.rendezvous.keys import DEFAULT_KEY_FILE, KeyFile, TorchrunKey
from stagewise.cluster.rendezvous.member import meet
from stagewise.errors import StagewiseError
from stagewise.messages.events import Events
from stagewise.net.addresses import parse_endpoint
from stagewise.storage.result import RunResult


def run(job: Job, events: Events) -> RunResult:
    spec, environment = job.spec, os.environ
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in environment]:
        raise StagewiseError(
            f"topology=torchrun, but {missing[0]} is not set. Start it as: "
            f"torchrun --nproc-per-node {spec.partition.workers} train.py topology=torchrun"
        )
    check_process_count(
        spec, int(environment["WORLD_SIZE"]), "torchrun", lambda workers: f"--nnodes x --nproc-per-node = {workers}"
    )
    # MASTER_PORT itself belongs to torchrun's store.
    token = "/".join(
        ["torchrun", environment.get("TORCHELASTIC_RUN_ID", ""), environment["MASTER_PORT"], str(job.number)]
    )
    master, port = parse_endpoint(spec.topology.master or environment["MASTER_ADDR"], "topology.master")
    on_one_host = environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]
    rank, master, key_file = int(environment["RANK"]), "localhost" if on_one_host else master, spec.topology.key_file
    store = "localhost" if rank == 0 else master, int(environment["MASTER_PORT"])
    default_key = TorchrunKey(token, store, rank, spec.partition.workers, on_one_host)
    rendezvous = Rendezvous(
        rank=rank,
        masters=[master],
        ports=[port] if port else derived_ports(spec, token),
        token=token,
        keys=default_key if key_file == DEFAULT_KEY_FILE else KeyFile(key_file),
        relaunched=True,
        quiet=environment.get("LOCAL_RANK", "0") != "0",
    )
    return meet(job, events, rendezvous)
