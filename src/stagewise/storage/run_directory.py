"""The names of what a run leaves in its directory."""

from pathlib import Path

METRICS = "metrics.jsonl"
GROUP_RATE = "lr_group_"  # in its lines, before the index of an entry of optimizer.groups
SAMPLES = "samples.jsonl"
SUMMARY = "summary.json"
WORKERS = "workers.json"
PAGE = "report.html"
TRACE = "trace.json"
UNFINISHED = "unfinished.json"
CHECKPOINTS = "checkpoints"
FINAL_WEIGHTS = "weights"
BEST_WEIGHTS = "best"
ADAPTER = "adapter"
FROZEN = "frozen"
RECIPE = "recipe"
EXPORT = "export"
GENERATIONS = "generations.jsonl"
LOGS = "logs"
PREDICTIONS = "predictions"
PREDICTIONS_TABLE = "predictions.csv"
TENSORBOARD = "tensorboard"
TRACKERS = "trackers"
SWEEP_TABLE = "sweep.csv"
HYDRA = ".hydra"
LOCK = ".lock"
LEASE = ".lease"
FROZEN_JOB = "job.json"
BATCH_SCRIPT = "job.sbatch"
SLURM_JOB_ID = "slurm-job-id"

OF_ONE_COMMAND = (SUMMARY, WORKERS, PAGE, TRACE, FROZEN_JOB, BATCH_SCRIPT, SLURM_JOB_ID)  # a resume writes them anew
RESULTS = (
    *OF_ONE_COMMAND,
    UNFINISHED,
    METRICS,
    SAMPLES,
    CHECKPOINTS,
    FINAL_WEIGHTS,
    BEST_WEIGHTS,
    ADAPTER,
    FROZEN,
    RECIPE,
    EXPORT,
    GENERATIONS,
    LOGS,
    PREDICTIONS,
    PREDICTIONS_TABLE,
    TENSORBOARD,
    TRACKERS,
)


def holds_a_run(directory: Path) -> bool:
    return any((directory / name).exists() for name in RESULTS)
