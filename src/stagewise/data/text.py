"""`data=text`: a file or a folder of text, as a next-token task."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.config.typed import convert
from stagewise.data.chats.rows import rows_of
from stagewise.data.files.encodings import open_text
from stagewise.data.files.holdout import Holdout
from stagewise.data.files.paths import files_under
from stagewise.data.files.splits import Splits, files_to_read, find_splits, is_split_name, unread_files
from stagewise.data.files.spool import map_array
from stagewise.data.pretrained_input import Processor, require_task
from stagewise.data.samples import Array, Samples, own_fitted
from stagewise.data.source import checksum
from stagewise.data.token_windows import TokenWindows, fitting_length
from stagewise.errors import StagewiseError, counted
from stagewise.storage.cache import cached, digest_of_files, uncached

_PIECE_CHARACTERS = 1 << 16
_TO_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_KEYS_OF_CHATS = ("messages", "conversations", "conversation", "instruction", "prompt", "chosen", "text")
_ADVICE = "In a folder, choose the files with data.pattern='*.txt'; for Parquet, use data=chat."


def text(
    path: str,
    split: str = "train",
    length: int | None = None,
    pattern: str = "*",
    encoding: str | None = None,
    val_path: str | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
    fitted: Mapping[str, Any] | None = None,
    processor: Processor | None = None,
) -> Samples:
    """Return one split of the text at `path`. conf/data/text.yaml explains the arguments."""
    require_task(processor, "causal_lm")
    holdout, learned = Holdout(split, path, val_path, val_fraction, seed), own_fitted(fitted, "text")
    splits = _splits(holdout.path, convert(str, pattern, "data.pattern"))
    (files,) = files_to_read([splits], holdout)
    # A run that joined these documents without end tokens goes on with the samples that it had.
    joins = "end_tokens" not in learned and holdout.was_trained_on(files, learned)
    template = None if joins else getattr(processor, "template", None)
    start, end = (template.start_token, template.end_token) if template else (None, None)
    tokens = _tokens(files, encoding, processor, start, end, is_seamless=bool(template))
    if length is None:
        length = fitting_length(len(tokens), processor, None if split == "train" else learned.get("length"))
    windows = TokenWindows(length, processor)
    rows, record = holdout.choose(count := windows.count(tokens, holdout.path), files, learned)
    ends = {"end_tokens": [] if end is None else [end], "length": length} if template else {}
    samples = windows.samples(tokens, rows, {"kind": "text", "split": record, **ends})
    samples.source = holdout.source(lambda: [f"{length} {checksum([tokens])}"])
    samples.notes, samples.warnings = unread_files([splits], files, holdout)
    if processor:
        samples.largest_token = int(tokens.max())
        samples.notes.insert(
            0,
            f"{holdout.path}: {counted(len(files), 'document')}{'' if end is None else ', each with an end token'}; "
            f"{counted(len(tokens), 'token')}, in {counted(count, 'window')} of {length:,} (data.length), which leave "
            f"{len(tokens) - 1 - count * length:,} over.",
        )
    if _holds_chats(files[0], encoding):
        samples.warnings.append(
            f"{files[0]} holds chats, and data=text learns its JSON as text. Did you mean data=chat?"
        )
    return samples


def _holds_chats(file: Path, encoding: str | None) -> bool:
    with contextlib.suppress(StagewiseError), contextlib.closing(rows_of(file, encoding)) as rows:
        return any(isinstance(row, dict) and not row.keys().isdisjoint(_KEYS_OF_CHATS) for _, row in islice(rows, 1))
    return False


def _splits(path: Path, pattern: str) -> Splits:
    """Return the files by split. Documents may have any names, so splits count only where they are beyond doubt."""
    if path.is_file():
        return Splits([path])
    files = [file for file in files_under(path) if fnmatch.fnmatchcase(file.name.lower(), pattern.lower())]
    if not files:
        raise StagewiseError(f"{path} holds no file that matches data.pattern={pattern}. Check both.")
    splits = find_splits(path, files)
    if splits.is_named and (splits.validation or splits.test):
        return splits
    held = [file for file in files if file.parent == path and is_split_name(file)]
    splits = find_splits(path, held)
    return Splits([file for file in files if file not in held], splits.validation, splits.test)


def _tokens(
    files: list[Path],
    encoding: str | None,
    processor: Processor | None,
    start: int | None,
    end: int | None,
    is_seamless: bool,
) -> Array:
    def write(folder: Path) -> None:
        with (folder / "tokens").open("wb") as stream:
            for file in files:
                pieces = _pieces(file, encoding, ends_line=end is None)
                if processor is None:
                    stream.writelines(piece.encode() for piece in pieces)
                    continue
                parts = _seamless(processor.tokenize, pieces) if is_seamless else map(processor.tokenize, pieces)
                for tokens in _document(parts, start, end):
                    stream.write(np.array(tokens, np.int32).tobytes())

    def read(folder: Path) -> Array:
        return map_array(folder / "tokens", np.int32 if processor else np.uint8)

    # A processor of the user's own may not say when it has changed.
    if not (identity := getattr(processor, "identity", None) if processor else "bytes"):
        return uncached(write, read)
    return cached(("text", digest_of_files(files), encoding, identity, start, end, is_seamless), write, read)


def _seamless(tokenize: Callable[[str], list[int]], pieces: Iterator[str]) -> Iterator[list[int]]:
    """Yield the tokens that the pieces have as one text. A token may span line ends, so they are cut after a word."""
    before, rest = "", next(pieces, "")
    for following in chain(pieces, [""]):
        cut = found.end() if following and (found := _TO_LAST_WORD_END.match(rest)) else len(rest)
        piece, rest = rest[:cut], rest[cut:] + following
        # Some tokenizers start a text with a space, so a piece follows the letter before it.
        known, joined = tokenize(before) if before else [], tokenize(before + piece)
        yield joined[len(known) :] if joined[: len(known)] == known else tokenize(piece)
        before = piece[-1:]


def _document(pieces: Iterator[list[int]], start: int | None, end: int | None) -> Iterator[list[int]]:
    """Yield a document's tokens between the tokens that start and end one, unless its text spells those already."""
    last: list[int] = []
    for tokens in filter(None, pieces):
        yield tokens if last or start is None or start == tokens[0] else [start, *tokens]
        last = tokens
    if last and end is not None and end not in last[-2:]:
        yield [end]


def _pieces(file: Path, encoding: str | None, ends_line: bool) -> Iterator[str]:
    """Yield pieces that end at a line end if possible, so a tokenizer sees whole words."""
    piece = "\n"
    with open_text(file, encoding, _ADVICE) as stream:
        for start in iter(functools.partial(stream.read, _PIECE_CHARACTERS), ""):
            piece = start + stream.readline(_PIECE_CHARACTERS)
            yield piece
    if ends_line and not piece.endswith("\n"):
        yield "\n"
