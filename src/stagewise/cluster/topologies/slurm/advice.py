"""Which key to change when Slurm refuses a job, or will never start it."""

from stagewise.config.schema import Spec

_FOR_REFUSALS = {
    "--time": "Write topology.time in minutes (90), or in quotes as '1:30:00' or '2-00:00:00'.",
    "time limit": "Lower topology.time to what `sinfo` shows for the queue. A run that is longer requeues itself.",
    "gres": "Check topology.gpus against `sinfo -o '%P %G'`.",
    "account": "Check topology.account and topology.queue.",
    "partition": "Check topology.queue and topology.nodes against `sinfo`.",
    "node count": "Lower topology.nodes; the default is one for each worker.",
    "memory": "Check topology.memory against `sinfo -o '%P %m'`.",
}
FOR_WAITS = {  # by the reason for which a job is pending. With any other, it only has to wait
    "PartitionNodeLimit": "The queue does not allow that many nodes. The default is one a worker; set topology.nodes.",
    "PartitionTimeLimit": _FOR_REFUSALS["time limit"],
    "PartitionConfig": "The queue cannot meet the request. Check topology.nodes, topology.cpus and topology.memory.",
}
_FOR_ENDINGS = {
    "TIMEOUT": "Raise topology.time, or topology.warn_before so that a step and a save fit into it.",
    "OUT_OF_MEMORY": "Raise topology.memory, or use more stages.",
    "PREEMPTED": "This queue does not requeue what it pre-empts. Go on with trainer.resume, or change topology.queue.",
}


def for_ending(state: str) -> str:
    """Return advice for a job that ended in this state and left no summary."""
    return _FOR_ENDINGS.get(state, "If that file is missing, put hydra.run.dir on a disk that the nodes share.")


def for_early_warning(spec: Spec) -> str:
    before = "a step was finished" if spec.action_traits.trains else f"action={spec.action} was done"
    return (
        f"The warning of the time limit came before {before}, so the job is not requeued. Raise topology.time, or "
        f"lower topology.warn_before={spec.topology.warn_before} (--signal in a script of your own)."
    )


def for_refusal(complaint: str) -> str:
    general = "Check topology.nodes, topology.cpus, topology.memory and the other requests against `sinfo`."
    return next((advice for words, advice in _FOR_REFUSALS.items() if words in complaint.lower()), general)
