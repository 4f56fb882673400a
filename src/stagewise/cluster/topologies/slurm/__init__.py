"""topology=slurm does what fits the place where it is typed."""

import os

from stagewise.cluster.agent.zygote import ZYGOTE
from stagewise.cluster.job import Job
from stagewise.cluster.topologies.slurm import allocation, submission, task
from stagewise.config.resolvers import slurm_step
from stagewise.errors import StagewiseError
from stagewise.messages.events import Events
from stagewise.storage.result import RunResult


def run(job: Job, events: Events) -> RunResult:
    if job.spec.topology.dry_run:
        return submission.write_only(job, events)
    if slurm_step():
        return task.run(job, events)
    ZYGOTE.stop_if_unused()  # only the tasks have workers
    if "SLURM_JOB_ID" in os.environ:
        return allocation.run(job, events)
    if job.spec.action_traits.converses:
        raise StagewiseError(
            f"action={job.spec.action} reads what you type, which a batch job cannot. Get nodes with "
            f"`salloc --ntasks={job.spec.partition.workers}`, and run the same command there."
        )
    return submission.run(job, events)
