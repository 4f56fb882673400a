"""Opens a model's tokenizer, so that it is the same whichever other libraries are installed."""

import json
from pathlib import Path
from typing import Any

from stagewise.common.extras import library


def open_tokenizer(folder: Path) -> Any:
    """Open the tokenizer. With mistral-common installed, transformers would by default give one with no template."""
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        return library("transformers.integrations.mistral").convert_tekken_tokenizer(str(folder / "tekken.json"))
    options = {"trust_remote_code": False, "local_files_only": True, "mistral_format": False}
    tokenizer = library().AutoTokenizer.from_pretrained(folder, **options)
    # Models that also read images may keep their template with their processor.
    if not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer
