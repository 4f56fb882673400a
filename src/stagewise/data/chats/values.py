"""Checks single values of a row, with a message that names the value."""

import json
from collections.abc import Mapping
from typing import Any

from stagewise.errors import StagewiseError

_MOST_LEVELS = 32


def text_of(value: Any, name: str) -> str:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise StagewiseError(f"{name} must be text, but is {short(value)}.")
    return value


def parsed(value: Any, name: str) -> Any:
    """Parse the value as JSON for as long as it is text, since tables and APIs store lists and objects that way."""
    found = value
    try:
        while isinstance(found, str):
            found = json.loads(found) if found.strip() else None
    except (ValueError, RecursionError):
        raise StagewiseError(f"{name} must be JSON, but is the text {short(value)}.") from None
    if found is not value:
        check_nested(found, name)
    return found


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    """Return a list of objects, without their keys that are null. A lone object counts as a list of one."""
    found = parsed(value, name) or []
    items = _as_rows(found) if isinstance(found, Mapping) else found
    if isinstance(items, list):
        items = [parsed(item, name) if isinstance(item, str) and item.startswith("{") else item for item in items]
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise StagewiseError(f"{name} must be a list of objects, but is {short(value)}.")
    return [present(item) for item in items]


def _as_rows(found: Mapping[str, Any]) -> list[Any]:
    """Return a lone object in a list. Older releases of `datasets` store a list of turns as an object of lists."""
    speakers = found.get("role", found.get("from"))
    if isinstance(speakers, list) and all(
        isinstance(own, list) and len(own) == len(speakers) for own in found.values()
    ):
        return [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]
    return [found]


def present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def check_nested(value: Any, name: str, level: int = 0) -> None:
    """Refuse a value that is nested too deeply, or that holds text which no tokenizer can encode."""
    if level > _MOST_LEVELS:
        raise StagewiseError(f"{name} is nested more than {_MOST_LEVELS} deep. Flatten it.")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise StagewiseError(f"{name} holds half a character, {value[error.start]!a}. Remove it.") from None
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            check_nested(item, name, level + 1)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def short(value: Any) -> str:
    text = "missing" if value is None else json.dumps(value[:80] if isinstance(value, str) else value, default=str)
    return text if len(text) <= 60 else f"{text[:60]}..."
