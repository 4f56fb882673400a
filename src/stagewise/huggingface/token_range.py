"""Refuses a token for which a pretrained model has no embedding."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from stagewise.common.tree import tensors_in
from stagewise.errors import StagewiseError


class TokenRange:
    """Checks token ids against a `PretrainedSource`. A tokenizer may have further tokens, as long as none is used."""

    def __init__(self, source: Any, new_tokens: Sequence[str]) -> None:
        self._source, self._new_tokens = source, new_tokens
        self._size = getattr(source.config.get_text_config(), "vocab_size", None)

    @property
    def may_be_exceeded(self) -> bool:
        """Whether the tokenizer has tokens beyond the vocabulary. It is false while the data has not opened one."""
        is_open = "_tokenizer" in vars(self._source)
        return bool(is_open and self._size and max(self._source.tokenizer.get_vocab().values()) >= self._size)

    def check_batch(self, input: Any, target: Any) -> None:
        ids = input.get("input_ids") if isinstance(input, Mapping) else next(iter(tensors_in(input)), None)
        for tokens, is_target in ((ids, False), (target if self._source.task.endswith("_lm") else None, True)):
            if isinstance(tokens, Tensor) and tokens.numel() and not tokens.is_floating_point():
                self.check(int(tokens.max()), is_target)

    def check(self, token: int, is_target: bool = False) -> None:
        if not self._size or token < self._size:
            return
        # A few models have more rows than their config says, so only the model itself can tell.
        sketch = self._source.sketch
        rows = len((sketch.get_output_embeddings() if is_target else sketch.get_input_embeddings()).weight)
        if token < rows:
            return
        where = f"the {'output layer' if is_target else 'embedding'} of {self._source.key} has only {rows:,} rows"
        try:
            text = self._source.tokenizer.convert_ids_to_tokens(token)
        except (StagewiseError, LookupError, OverflowError):  # the data brings its own ids
            text = None
        if text is None:
            raise StagewiseError(f"The data has the token id {token}, but {where}. Use that model's own tokenizer.")
        listed = ",".join(json.dumps(own, ensure_ascii=False) for own in (*self._new_tokens, text))
        raise StagewiseError(
            f"The data has the token {text}, which needs row {token}, but {where}. To add the row and train it, add "
            f"{shlex.quote(f'model.new_tokens=[{listed}]')}; or take the token out of the data or the chat template."
        )
