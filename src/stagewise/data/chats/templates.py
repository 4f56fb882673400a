"""`data.template` and `data.template_kwargs`. A run records both, and a run from its weights goes on with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.config.typed import convert
from stagewise.data.files.encodings import open_text
from stagewise.data.pretrained_input import Template
from stagewise.errors import StagewiseError

_KEYS = ("template_file", "template_text", "template_kwargs", "end_tokens")


def chosen_template(
    own: Template, file: object, settings: object, fitted: Mapping[str, Any], rereads: bool = False
) -> tuple[Template, dict[str, Any]]:
    """Return the template to use in place of the model's `own`, and the record to keep in `fitted`.

    A file that the weights were trained with is not read again, unless it `rereads` and the file is still there.
    """
    file = convert(str | None, file, "data.template")
    settings = convert(dict[str, Any] | None, settings, "data.template_kwargs") or {}
    record: dict[str, Any] = {key: fitted[key] for key in _KEYS if fitted.get(key)}
    if file and (file != record.get("template_file") or (rereads and Path(file).expanduser().is_file())):
        record = {"template_file": file, "template_text": _read(file)}
    if settings:
        record["template_kwargs"] = record.get("template_kwargs", {}) | settings
    return own.changed(record.get("template_text"), record.get("template_kwargs")), record


def _read(file: str) -> str:
    if "{" in file or not (path := Path(file).expanduser()).is_file():
        raise StagewiseError(
            f"data.template={file[:100]}: there is no such file (looked from {Path.cwd()}). Give a file with a Jinja "
            "chat template, such as a model's chat_template.jinja."
        )
    with open_text(path, None, "Give a Jinja chat template.") as stream:
        text = stream.read()
    if "messages" not in text or path.suffix.lower() == ".json":
        raise StagewiseError(f"data.template={file} is no chat template. Give Jinja text that renders `messages`.")
    return text
