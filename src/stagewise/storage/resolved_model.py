"""What worker 0 finds out about the model that the config names, and the form in which runs store that."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stagewise.config.schema import ModelSpec, Spec
from stagewise.config.typed import convert, field_types
from stagewise.storage.peft_format import unwrapped_name
from stagewise.storage.tensor_files import StoredTensor


@dataclass(frozen=True)
class ResolvedAdapter:
    """A LoRA adapter as it fits one model, with modules under their full names."""

    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    trained: tuple[str, ...]  # modules that are trained whole
    saved: tuple[str, ...]  # those, and the ones that training changes without gradients
    transposed: tuple[str, ...]  # targets whose weight is inputs x outputs
    pattern: Any  # what PEFT takes for just the targets: a list of names, or a regular expression
    use_rslora: bool = False
    parameters: tuple[str, ...] = ()  # adapted weights that no layer of their own holds, as fused experts
    tokens: dict[str, list[int]] = field(default_factory=dict)  # the only rows that train, by embedding or output layer
    replaced: tuple[str, ...] = ()  # frozen tensors that the adapter brings along, as grown embeddings
    untied: tuple[str, ...] = ()  # tied parameters that get values of their own, as a saved head
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of PEFT's LoraConfig, as use_dora
    initialisation: dict[str, Any] = field(default_factory=dict)  # those of an initialisation that has lasting effects
    tokenizer: str | None = None  # the PEFT folder, if that has one
    vocabulary: int | None = None  # its size, if the PEFT folder has changed it

    @property
    def changes_base(self) -> bool:
        return self.initialisation.get("init_lora_weights", "mica") != "mica"

    def sizes_of(self, name: str) -> tuple[int, float]:
        """Return the rank and the alpha of a target or a parameter."""

        def chosen(option: str, usual: Any) -> Any:
            patterns = self.options.get(option, {}).items()
            return next((value for key, value in patterns if re.match(rf"(.*\.)?({key})$", name)), usual)

        return chosen("rank_pattern", self.rank), chosen("alpha_pattern", self.alpha)

    def scale_of(self, name: str) -> float:
        rank, alpha = self.sizes_of(name)
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def wrapper_of(self, parameter: str) -> str:
        """Return the module that holds a parameter's adapter. PEFT wraps its owner once for each, the first inmost."""
        owner, later = parameter.rpartition(".")[0], self.parameters[self.parameters.index(parameter) + 1 :]
        return owner + ".base_layer" * sum(name.rpartition(".")[0] == owner for name in later)

    def wrapped_name(self, name: str) -> str:
        """Return the name that one of the model's tensors has once PEFT has wrapped its layer."""
        module, _, attribute = name.rpartition(".")
        depth = (module in self.targets) + sum(other.rpartition(".")[0] == module for other in self.parameters)
        wrappers = ".token_adapter.base_layer" if module in self.tokens else ".base_layer" * depth
        return f"{module}{wrappers}.{attribute}".lstrip(".")


@dataclass(frozen=True)
class PretrainedFiles:
    """What a run takes from a pretrained model's folder. It is empty for other models, and on all workers but 0."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by the model's names
    copies: list[str] = field(default_factory=list)  # files that go into weights/ as they are, as the tokenizer's
    texts: dict[str, str] = field(default_factory=dict)  # and those that are written anew, by name
    name: str | None = None  # on the hub, or the folder's whole path
    new: list[str] = field(default_factory=list)  # parameters that it has no values for
    has_other_config: bool = False  # than its folder, as with the data's classes
    files_of_old_head: list[str] = field(default_factory=list)  # they hold a head of another size
    new_token_ids: list[int] = field(default_factory=list)  # of `model.new_tokens`
    grown: list[str] = field(default_factory=list)  # tensors with rows for those tokens, or for a PEFT folder's
    of_adapter: dict[str, StoredTensor] = field(default_factory=dict)  # from `adapter.weights`, for any model
    quantization_config: dict[str, Any] | None = None  # of its config.json


@dataclass(frozen=True)
class ResolvedModel(ModelSpec):
    """All that a worker needs to build the model and its loss. A pretrained model has become a `module` here."""

    files: PretrainedFiles = PretrainedFiles()
    stored_bytes: int = 4  # of an entry in the files that the weights come from
    published_dtype: str | None = None  # of a pretrained model, as "bfloat16"
    quantization: str | None = None  # of its files: "nf4", "int8" or "mxfp4"
    adapter: ResolvedAdapter | None = None
    only_text: bool = False  # the data has no images or sounds: see model/frozen/unused.py
    packed: bool = False  # see huggingface/packed.py
    sharing_limit: int = 0  # packed sequences of up to so many tokens share their prefixes; 0 if none may
    draws_random: bool = True  # false only where the trial of packing has shown that it does not
    tracing: dict[str, Any] | None = None  # the trace of `module`, if it is cut
    notes: tuple[str, ...] = ()  # for the user

    @classmethod
    def from_stored(cls, description: Mapping[str, Any]) -> "ResolvedModel":
        """Return the model of a checkpoint's manifest or a stagewise.json. It has no files, and is whole and padded."""
        keys = {key: value for key, value in description["model"].items() if key in field_types(ModelSpec)}
        dtype = description["model"].get("published_dtype")
        return dataclasses.replace(
            convert(cls, keys, "model"), adapter=stored_adapter(description), published_dtype=dtype
        )

    def to_stored(self) -> dict[str, Any]:
        keys = {key: getattr(self, key) for key in field_types(ModelSpec)}
        return keys | {
            "resolved_adapter": self.adapter and dataclasses.asdict(self.adapter),
            "published_dtype": self.published_dtype,
        }

    def takes_turns(self, spec: Spec) -> bool:
        """Tell whether one CPU's workers generate in turns. A token reads all weights, however few prompts share it."""
        return self.packed and spec.action_traits.generates and spec.topology.traits.one_host

    def stored_name(self, name: str) -> str:
        """Return a tensor's name in files, which is the one from before PEFT moved its layer into `base_layer`."""
        return unwrapped_name(name) if self.adapter else name


def stored_adapter(description: Mapping[str, Any]) -> ResolvedAdapter | None:
    return convert(ResolvedAdapter | None, description.get("model", {}).get("resolved_adapter"), "the stored adapter")
