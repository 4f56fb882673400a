"""The names of what a run leaves in its directory."""

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
WORKERS = "workers.json"
PAGE = "report.html"
TRACE = "trace.json"
CHECKPOINTS = "checkpoints"
FINAL_WEIGHTS = "weights"
LOGS = "logs"
PREDICTIONS = "predictions"
PREDICTIONS_TABLE = "predictions.csv"
TENSORBOARD = "tensorboard"

RESULTS = (
    METRICS,
    SUMMARY,
    WORKERS,
    PAGE,
    TRACE,
    CHECKPOINTS,
    FINAL_WEIGHTS,
    LOGS,
    PREDICTIONS,
    PREDICTIONS_TABLE,
    TENSORBOARD,
)
