"""New rows of a table, as the input of a model that was trained on one."""

import csv
import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.data.csv_file import csv_file
from stagewise.data.samples import own_fitted
from stagewise.errors import StagewiseError
from stagewise.huggingface.folder import CONFIG
from stagewise.huggingface.source import PretrainedSource
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.storage.run_directory import FINAL_WEIGHTS
from stagewise.unsplit.model import weights_of


def encode_rows(path: Path, rows: Any) -> Any:
    described = weights_of(path).description
    if not (fitted := own_fitted(described.get("fitted"), "csv")):
        raise StagewiseError(f"{path} was not trained with data=csv, so there is no reading of rows to repeat.")
    model, processor = ResolvedModel.from_stored(described), None
    if model.name and model.module:
        folder = next((place for place in (path / FINAL_WEIGHTS, path) if (place / CONFIG).exists()), model.name)
        revision = model.revision if folder == model.name else None
        as_trained = dataclasses.replace(model, name=str(folder), revision=revision, task=model.module["task"])
        processor = PretrainedSource(as_trained, {"_target_": f"{csv_file.__module__}.{csv_file.__name__}"}, "rows")
    with tempfile.TemporaryDirectory() as temporary:
        file = rows if isinstance(rows, str | Path) else _as_csv(rows, Path(temporary, "rows.csv"))
        settings = described.get("reusable", {}).get("data", {})
        keys = ("dates", "decimal") if file is rows else ("dates",)  # Python writes numbers with a point
        reading = {key: settings[key] for key in keys if key in settings}
        table = csv_file(str(file), "predict", fitted=fitted, processor=processor, **reading)
        return table.collate(table.__getitems__(list(range(len(table)))))[0]


def _as_csv(rows: Any, file: Path) -> Path:
    """Write the rows to a CSV file, so that they are parsed just as the training data was."""
    records = rows.to_dict("records") if hasattr(rows, "to_dict") else list(rows)
    if not records or not all(isinstance(record, Mapping) for record in records):
        raise StagewiseError("rows must be the path of a CSV file, a DataFrame, or a list of dicts by column.")
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, dict.fromkeys(name for record in records for name in record))
        writer.writeheader()
        writer.writerows(records)
    return file
