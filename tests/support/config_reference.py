"""Makes docs/config.md from the schema and the comments in conf/. `make docs` writes it, and a test compares."""

import dataclasses
import re
from pathlib import Path

from stagewise.config.schema import Spec
from stagewise.config.typed import describe_type, field_types

CONF = Path(__file__).parents[2] / "conf"
_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):(?: (?P<default>[^#]*?))? *(?:# (?P<meaning>.*))?")
_FILLED_IN = ("trainer.chooses_microbatches", "reusable")
_OPENING = """# Config reference

`group=option` chooses an option, and `section.key=value` sets a key; `???` must be set. `make docs` makes this page
from the schema and the comments in `conf/`. `optimizer` and `lr_scheduler` also take any argument of their class,
with `+`.
"""


def schema_types():
    """By dotted key. Those that stagewise writes for itself are left out."""
    types = {}
    for name, kind in field_types(Spec).items():
        inner = field_types(kind) if dataclasses.is_dataclass(kind) else {}
        types |= {f"{name}.{key}": own for key, own in inner.items()} or {name: kind}
    return {key: kind for key, kind in types.items() if key not in _FILLED_IN}


def _keys(file, section):
    """(key, default, meaning) of each line with a comment, at the depth of a section's keys."""
    parent = None
    for line in filter(None, map(_LINE.fullmatch, file.read_text().splitlines())):
        if not line["indent"]:
            parent = line["name"]
        is_nested = bool(line["indent"]) and section in (None, "callbacks", parent)
        if line["meaning"] and (line["default"] or line["name"] == "checksums") and (is_nested or not line["indent"]):
            path = [section if section != parent else None, parent if is_nested else None, line["name"]]
            yield ".".join(filter(None, path)), line["default"] or "see the file", line["meaning"]


def _table(rows, types):
    lines = ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
    for key, default, meaning in rows:
        values = (
            describe_type(types[key]).replace(", as [a,b]", "").replace(", as {key: value}", "") if key in types else ""
        )
        text = re.sub(r"([*_])", r"\\\1", meaning)
        lines.append(f"| `{key}` | `{default}` | {values} | {text} |")
    return "\n".join(lines)


def reference():
    types, shared = schema_types(), list(_keys(CONF / "config.yaml", None))
    parts = [_OPENING, "## Root\n", _table([row for row in shared if "." not in row[0]], types)]
    groups = re.findall(r"^  - (\w+): (\w+)$", (CONF / "config.yaml").read_text(), re.MULTILINE)
    for group, default in groups:
        files = sorted((CONF / group).glob("*.yaml"), key=lambda file: (file.stem != default, file.stem))
        names = ", ".join(f"`{file.stem}`" for file in files)
        parts += [
            f"\n## {group}\n",
            f"Options: {names}. The default is {'none' if default == 'null' else 'the first'}.",
        ]
        if rows := [row for row in shared if row[0].startswith(f"{group}.")]:
            parts += ["", _table(rows, types)]
        for file in files if group != "experiment" else ():
            if own := [row for row in _keys(file, group) if row[0] not in {key for key, _, _ in rows}]:
                parts += [f"\n`{group}={file.stem}` adds:\n", _table(own, types)]
    for section in ("generate", "plan"):
        parts += [f"\n## {section}\n", _table([row for row in shared if row[0].startswith(f"{section}.")], types)]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
