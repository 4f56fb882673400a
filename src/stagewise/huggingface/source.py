"""A pretrained model's config, task, and tokenizer or image processor, in the form that datasets get."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional

from stagewise.common.extras import library
from stagewise.common.tracebacks import describe_broken_package
from stagewise.config.instantiate import takes
from stagewise.config.schema import ModelSpec, Node, Spec
from stagewise.config.typed import show
from stagewise.data.flat import IGNORED, LABELS
from stagewise.errors import StagewiseError, suggest
from stagewise.huggingface.adapter_vocabulary import adapters_vocabulary
from stagewise.huggingface.architectures import model_class, refuse_unless_causal
from stagewise.huggingface.chat_template import ChatTemplate
from stagewise.huggingface.conversion import sketch_of
from stagewise.huggingface.folder import CONFIG, companions, find_folder
from stagewise.huggingface.library import AUTO_CLASSES, first_line
from stagewise.huggingface.new_tokens import NewTokens
from stagewise.huggingface.quantized import quantization_of
from stagewise.huggingface.rope import is_dynamic
from stagewise.huggingface.settings import change_settings
from stagewise.huggingface.token_range import TokenRange
from stagewise.huggingface.tokenizer import open_tokenizer
from stagewise.storage.cache import digest_of_files

_NOT_SETTINGS = ("architectures", "dtype", "_name_or_path")
_UNLIMITED = 1 << 20
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


class PretrainedSource:
    """The folder of a pretrained model: its config, its task, and its tokenizer or image processor."""

    def __init__(
        self,
        spec: ModelSpec,
        data: Node,
        data_key: str,
        only_plans: bool = False,
        conversion: Callable[[int, int | None], float] = lambda *_: 0,
        run: Spec | None = None,
    ) -> None:
        """Open the model. With `only_plans`, no weights are fetched, and a missing tokenizer is imitated.

        `conversion` gives the disk that streaming will take, from the bytes of the model's files and of one entry.
        The adapter that `run` starts from may bring its own tokenizer and vocabulary.
        """
        self.only_plans, self.notes = only_plans, list[str]()
        assert spec.name
        self.key = f"model.name={spec.name}"
        self._has_own_loss = spec.loss is None
        library()
        self.folder = find_folder(spec.name, spec.revision, with_weights=False)
        is_local = Path(spec.name).expanduser().is_dir()
        self.name = str(self.folder) if is_local else spec.name
        self.commit = None if is_local else self.folder.name
        self.config = self._open(library().AutoConfig, CONFIG)
        self.quantization = quantization_of(self.config.to_dict(), self.key)
        # The model is built plain, and its weights are dequantized for each product.
        parts = self.config, self.config.get_text_config(decoder=True)
        found = [vars(part).pop("quantization_config", None) for part in parts]
        self.quantization_config = found[0] or found[1]
        self._published = self._settings()
        change_settings(self.config, spec.config, self.key)
        self.task: str = self._choose_task(spec.task, has_labels=takes(data, data_key, "target"))
        if self.task == "causal_lm":
            refuse_unless_causal(self.config, self.key, run.adapter if run else None)
        if spec.config:
            self._check_changed_settings(spec.config)
        # The weights come last, so that whatever the config rules out is refused before the download.
        if not only_plans:
            entry_bytes = None if self.quantization else getattr(self.config.dtype, "itemsize", 4)
            find_folder(spec.name, self.commit, conversion=lambda size: conversion(size, entry_bytes))
        tokenizer_folder, size = adapters_vocabulary(run, self.task, self.config) if run else (None, None)
        self._tokenizer_folder, text_config = tokenizer_folder or self.folder, self.config.get_text_config()
        if is_resized := bool(size and size != text_config.vocab_size):
            text_config.vocab_size = size
        self.is_resized = is_resized or bool(spec.new_tokens)
        reads_tokens = self.task not in ("image_classification", "audio_classification")
        if spec.new_tokens and not reads_tokens:
            raise StagewiseError(f"model.new_tokens is set, but {self.key} ({self.task}) reads no tokens. Drop it.")
        self.new_tokens = NewTokens(spec.new_tokens, self._tokenizer, self.config) if spec.new_tokens else None
        self.token_range = TokenRange(self, spec.new_tokens) if reads_tokens else None

    def _check_changed_settings(self, changes: Mapping[str, Any]) -> None:
        try:
            sketch_of(self.task, self.config.to_json_string(use_diff=False))
        except StagewiseError:
            raise
        except Exception as error:
            cause = f"it does not know or lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(". ")
            raise StagewiseError(
                f"model.config={show(changes)}: transformers cannot build {self.key} so: {' '.join(cause.split())}. "
                "Correct those settings, or drop them."
            ) from None

    @functools.cached_property
    def companions(self) -> list[str]:
        """The small files that results are saved with. An adapter's tokenizer replaces all of the model's own."""
        files = companions(self.folder)
        if self._tokenizer_folder == self.folder:
            return files
        kept = [file for file in files if Path(file).name.endswith(("generation_config.json", "processor_config.json"))]
        return list({Path(file).name: file for file in (*kept, *companions(self._tokenizer_folder))}.values())

    def has_other_config(self) -> bool:
        """Return whether the data or `model.config` have changed what the folder's config.json says."""
        return self._settings() != self._published

    def _settings(self) -> str:
        return repr({name: value for name, value in self.config.to_dict().items() if name not in _NOT_SETTINGS})

    def model_class(self, task: str) -> Any:
        return model_class(task, self.config)

    def _choose_task(self, given: str | None, has_labels: bool) -> str:
        possible = {task: kind for task in AUTO_CLASSES if (kind := self.model_class(task))}
        if not possible:
            raise StagewiseError(
                f"{self.key} is a {self.config.model_type} model, which is no language model for text alone, and no "
                "classifier of texts, images or sounds. Give it as model.module, with a loss of your own."
            )
        if given and given not in possible:
            raise StagewiseError(f"model.task={given}: {self.key} cannot do that. {suggest('', possible)}")
        if self.config.is_encoder_decoder:  # the causal class of such a model is its decoder alone
            is_a_classifier = any("Classification" in name for name in self.config.architectures or ())
            if not given and "seq2seq_lm" in possible and not is_a_classifier:
                return "seq2seq_lm"
            possible = {task: kind for task, kind in possible.items() if task != "causal_lm"} or possible
        saved_as = [task for task, kind in possible.items() if kind.__name__ in (self.config.architectures or ())]
        # BERT has a causal class too, but was trained to see both ways.
        is_encoder = type(self.config) in library().MODEL_FOR_MASKED_LM_MAPPING
        preferred = ["text_classification"] if has_labels or (is_encoder and not saved_as) else saved_as
        return given or next(task for task in (*preferred, *possible) if task in possible)

    @property
    def positions(self) -> int:
        if is_dynamic(self.config):  # its frequencies stretch to any length
            return _UNLIMITED
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def max_length(self) -> int:
        if self.task in ("image_classification", "audio_classification"):
            return self.positions
        return int(min(self.positions, self._tokenizer.model_max_length))

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @functools.cached_property
    def identity(self) -> str:
        """Return a key that identifies the tokenizer, for caching its work."""
        files = [file for file in map(Path, self.companions) if file.name != "generation_config.json"]
        added = f" {self.new_tokens.ids}" if self.new_tokens else ""
        return f"{library().__version__} {type(self._tokenizer).__name__} {digest_of_files(files)}{added}"

    @functools.cached_property
    def template(self) -> ChatTemplate:
        stops = self.generation_config.eos_token_id
        return ChatTemplate(self._tokenizer, self.identity, stops if isinstance(stops, list) else [stops])

    @functools.cached_property
    def generation_config(self) -> Any:
        settings = library().GenerationConfig
        for folder in (self._tokenizer_folder, self.folder):
            if (folder / "generation_config.json").exists():
                with self._opening("generation_config.json"):
                    return settings.from_pretrained(folder)
        return settings.from_model_config(self.config)

    def encode_texts(self, texts: list[str]) -> dict[str, Tensor]:
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        return dict(self._tokenizer(list(texts), return_tensors="pt", **options))

    def encode_targets(self, texts: list[str]) -> Tensor:
        """Tokenize the targets of an encoder-decoder, and pad them with -100."""
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        encoded = self._tokenizer(text_target=list(texts), return_tensors="pt", **options)
        return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, IGNORED)

    @property
    def pad_token_id(self) -> int:
        token = getattr(self.config.get_text_config(), "pad_token_id", None)
        return self._tokenizer.pad_token_id or 0 if token is None and self.task == "text_classification" else token or 0

    def adapt(self, input: Any, target: Any, is_flat: bool) -> tuple[Any, Any]:
        """Return a batch as the model and the loss need it. `is_flat` says the samples were dicts with `labels`."""
        if is_flat:
            kept = {key: value for key, value in input.items() if isinstance(value, Tensor)}
            input = kept if self._has_own_loss else {key: value for key, value in kept.items() if key != LABELS}
        if self.token_range:
            self.token_range.check_batch(input, target)
        if not isinstance(target, Tensor) or target.dim() != 2:
            return input, target
        if self.task == "causal_lm" and is_flat:
            return input, functional.pad(target[:, 1:], (0, 1), value=IGNORED)
        if self.task == "seq2seq_lm":
            input = input if isinstance(input, Mapping) else {"input_ids": input}
            return {"decoder_input_ids": self._decoder_input(target), **input}, target
        return input, target

    def _decoder_input(self, target: Tensor) -> Tensor:
        if shift := getattr(self.sketch, "prepare_decoder_input_ids_from_labels", None):
            return shift(labels=target)
        shifted = functional.pad(target[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.pad_token_id)

    @functools.cached_property
    def sketch(self) -> Any:
        return sketch_of(self.task, self.config.to_json_string(use_diff=False))

    def encode_images(self, images: list[Any]) -> dict[str, Tensor]:
        mode = "L" if getattr(self.config, "num_channels", 3) == 1 else "RGB"
        return dict(self._image_processor([image.convert(mode) for image in images], return_tensors="pt"))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self.only_plans and not any(file for name in _TOKENIZER_FILES for file in self._tokenizer_folder.glob(name)):
            self.notes.append(f"{self.key} has no tokenizer, so four characters count as a token.")
            return _rough_tokenizer()
        with self._opening("tokenizer"):
            tokenizer = open_tokenizer(self._tokenizer_folder)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # with no files, transformers makes an empty one
            raise StagewiseError(f"{self.key} has no tokenizer. Add one with tokenizer.save_pretrained(FOLDER).")
        # Padding on the left would shift the positions of most models.
        tokenizer.padding_side = "right"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if self.task == "text_classification":  # a decoder finds the last real token by it
            self.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return tokenizer

    @functools.cached_property
    def _image_processor(self) -> Any:
        auto = library("transformers.models.auto.image_processing_auto").AutoImageProcessor
        return self._open(auto, "image processor", backend="pil")

    def _open(self, auto: Any, what: str, **options: Any) -> Any:
        with self._opening(what):
            return auto.from_pretrained(self.folder, trust_remote_code=False, local_files_only=True, **options)

    @contextlib.contextmanager
    def _opening(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise StagewiseError(
                describe_broken_package(error)
                or f"{self.key}: its {what} cannot be opened: {first_line(error)}\nCheck that the files are whole, and "
                "that transformers is recent enough. Code that comes with a model is never run."
            ) from None


def _rough_tokenizer() -> Any:
    tokenizers = library("tokenizers")
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "<any>": 1}, "<any>"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]{1,4}"), "isolated")
    return library().TokenizersBackend(tokenizer_object=pieces, eos_token="<end>", pad_token="<end>")
