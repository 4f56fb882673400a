"""Under srun: be one worker."""

import os

from stagewise.cluster.job import Job
from stagewise.cluster.rendezvous.base import Rendezvous, check_process_count, derived_ports
from stagewise.cluster.rendezvous.keys import DEFAULT_KEY_FILE, KeyFile, RunDirectoryKey
from stagewise.cluster.rendezvous.member import meet
from stagewise.cluster.topologies.slurm.notation import expand_nodes
from stagewise.cluster.topologies.slurm.requeueing import Requeueing
from stagewise.common.limits import usable_cores
from stagewise.config.resolvers import slurm_step
from stagewise.messages.events import Events
from stagewise.net.addresses import parse_endpoint
from stagewise.storage.result import RunResult


def run(job: Job, events: Events) -> RunResult:
    spec, environment = job.spec, os.environ
    rank = int(environment["SLURM_PROCID"])
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS") or environment["SLURM_NTASKS"])
    check_process_count(spec, tasks, "srun", lambda workers: f"--ntasks={workers}")
    token = f"slurm/{slurm_step()}/{environment.get('SLURM_RESTART_COUNT', 0)}/{job.number}"
    nodes = list(dict.fromkeys(expand_nodes(environment["SLURM_STEP_NODELIST"])))
    # No variable says where rank 0 is, so the others knock at every node; the token tells them when they are right.
    master, port = parse_endpoint(spec.topology.master, "topology.master") if spec.topology.master else (None, None)
    key_file = spec.topology.key_file
    rendezvous = Rendezvous(
        rank=rank,
        masters=[master] if master else nodes if len(nodes) > 1 else ["localhost"],
        ports=[port] if port else derived_ports(spec, token),
        token=token,
        keys=RunDirectoryKey(job.run_dir, token) if key_file == DEFAULT_KEY_FILE else KeyFile(key_file),
        relaunched=True,
        threads=_granted_cpus(),
        quiet=True,
    )
    requeueing = Requeueing(job, events)
    result = meet(job, events, rendezvous)
    requeueing.consider(result)  # only rank 0's result names a signal
    return result


def _granted_cpus() -> int:
    environment = os.environ
    if "SLURM_CPUS_PER_TASK" in environment:
        return int(environment["SLURM_CPUS_PER_TASK"])
    neighbours = len(environment.get("SLURM_GTIDS", "0").split(","))
    return max(1, min(usable_cores(), int(environment.get("SLURM_CPUS_ON_NODE", 1)) // neighbours))
