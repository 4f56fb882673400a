"""Words the data and the weights that a score belongs to."""

from pathlib import Path
from typing import Any

from stagewise.config.schema import Spec
from stagewise.errors import counted, printable, shown_path
from stagewise.storage.result import SCORED


def shown_data(scored: dict[str, Any]) -> str:
    """Describe the data of a score, as "60 held-out samples of trees.csv"."""
    part = scored["part"]
    amount = counted(scored["samples"], "held-out sample" if part == "held out" else "sample")
    tokens = f" ({counted(scored['tokens'], 'token')})" if "tokens" in scored else ""
    inside = "" if part in ("all", "held out") else f"{part} in "
    trained = ", which the weights were trained on" if scored.get("trained_on") else ""
    return f"{'all ' if part == 'all' else ''}{amount}{tokens} of {inside}{_shown(scored['data'])}{trained}"


def counts_tokens(spec: Spec | None, evaluation: dict[str, Any]) -> bool:
    """Return whether an evaluation's `val_accuracy` is the share of tokens that were predicted, and not of answers."""
    return "tokens" in evaluation.get(SCORED, {}) and (spec is None or spec.is_supervised)


def shown_weights(scored: dict[str, Any]) -> str:
    return _shown(scored["weights"])


def _shown(text: str) -> str:
    return printable(shown_path(Path(text)) if text.startswith("/") else text)
