"""Which class of transformers a config means, which of its parts read text, and which models cannot be used."""

import inspect
from typing import Any

import torch

from stagewise._compat.transformers import model_class_for
from stagewise.common.extras import library
from stagewise.config.schema import AdapterSpec
from stagewise.errors import StagewiseError
from stagewise.huggingface.library import AUTO_CLASSES

_IMAGE, _SOUND = "needs an image with each text", "writes sounds, and no text"
_DRAFTS = "only drafts tokens for a larger model, from that model's hidden states"
_SEES_AHEAD = "sees the tokens that it should predict"
# What rules these families out shows neither in a config nor in the signature of a forward.
_RULED_OUT = {
    **dict.fromkeys(("idefics", "kosmos-2"), _IMAGE),
    **dict.fromkeys(("musicgen", "musicgen_melody"), _SOUND),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _DRAFTS),
    **dict.fromkeys(("pi0", "pi05"), "gives a robot's actions, and no text"),
    **dict.fromkeys(("cpmant", "prophetnet", "xlnet"), _SEES_AHEAD),
    "shieldgemma2": "only rates images",
    "diffusion_gemma": "writes by diffusion, and not token by token",
}
# The settings that let a token see later ones: their values that do, and one that does not.
_DIRECTIONS = {
    "is_decoder": ((False,), "true"),
    "causal": ((False,), "true"),
    "is_causal": ((False,), "true"),
    "use_bidirectional_attention": ((True, "all"), "null"),
}
_WITHIN_THE_DECODER = (
    "MllamaCrossAttentionDecoderLayer",
    "Phi4MultimodalFeatureEmbedding",
    "GitVisionModel",
    "GitProjection",
)
_ALWAYS_CALLED = ("Gemma3nMultimodalEmbedder",)  # on text too, whose positions then drop its result
_MISREAD_BY_PEFT = ("deepseek_ocr2", "unlimited_ocr")  # in all of their layers: see `conversion.misread_by_peft`
_FROM_TIMM = {"timm_wrapper", "gemma3n_vision"}


def auto_class(task: str, config: Any) -> Any:
    """Return the Auto class that builds the model.

    A language model with an encoder for images or sounds is built whole, so that the results have the published names
    and every published tensor. Some families have a class for the text alone too, which serves where it was saved so.
    """
    usual, wrapper = getattr(library(), AUTO_CLASSES[task]), library().AutoModelForImageTextToText
    if task != "causal_lm" or config.is_encoder_decoder or not model_class_for(wrapper, config):
        return usual
    alone = text_only_class(config)
    return usual if alone and alone.__name__ in (config.architectures or ()) else wrapper


def model_class(task: str, config: Any) -> Any:
    return model_class_for(auto_class(task, config), config)


def text_only_class(config: Any) -> Any:
    """Return the class that holds just the text model of a vision wrapper, if the family has one."""
    alone = model_class_for(library().AutoModelForCausalLM, config)
    return None if model_class_for(library().AutoModelForImageTextToText, config) in (None, alone) else alone


def beside_the_text(model: Any) -> list[str]:
    """List a language model's modules that are there only for images or sounds, such as their encoders."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        return []
    modules = dict(model.named_modules())
    is_wrapper = model.config.get_text_config() is not model.config
    text = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()) if is_wrapper else [model]
    paths = [f"{name}.".lstrip(".") for name, module in modules.items() if module in text]
    within = tuple(f"{name}." for name, module in modules.items() if type(module).__name__ in _WITHIN_THE_DECODER)

    def reads_text(path: str) -> bool:
        return any(path.startswith(other) or other.startswith(path) for other in paths) and not path.startswith(within)

    return [name for name in modules if name and not reads_text(f"{name}.")]


def prepare_for_text(model: Any) -> None:
    """Mark the modules whose weights model/frozen/ must spare or may leave out, and mend some families' habits."""
    called = tuple(f"{name}." for name, module in model.named_modules() if type(module).__name__ in _ALWAYS_CALLED)
    for name in beside_the_text(model):
        marks = {"reads_no_text": True, "is_never_called_on_text": not f"{name}.".startswith(called)}
        vars(model.get_submodule(name)).update(marks)
    for name, module in model.named_modules():
        if name.endswith(".altup.prediction_coefs"):  # Gemma 3n clamps these few numbers in place as it trains
            vars(module)["changes_its_weight"] = True
    # To stay within fp16, RWKV would divide weights in place as it leaves training, and not their adapters.
    if model.config.model_type == "rwkv":
        model.config.rescale_every = 0
    if model.config.model_type == "molmo2":
        model.base_model.register_forward_pre_hook(_without_image_tokens, with_kwargs=True)


def _without_image_tokens(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Supply what the processor would: in training, Molmo 2 insists on being told which tokens are an image's."""
    if kwargs.get("mm_token_type_ids") is None and kwargs.get("input_ids") is not None:
        kwargs = kwargs | {"mm_token_type_ids": torch.zeros_like(kwargs["input_ids"])}
    return args, kwargs


def refuse_unless_causal(config: Any, key: str, adapter: AdapterSpec | None = None) -> None:
    """Refuse a model that cannot predict each next token from the text before it, or take the adapter."""
    if found := _obstacle(config) or (adapter and _obstacle_to(adapter, config.model_type)):
        raise StagewiseError(f"{key} is a {config.model_type} model, which {found[0]}. {found[1]}")


def _obstacle(config: Any) -> tuple[str, str] | None:
    """Return the cause and the fix."""
    other = "Choose a language model, or give this one as model.module, with data and a loss of your own."
    image = inspect.signature(model_class("causal_lm", config).forward).parameters.get("pixel_values")
    if cause := _IMAGE if image and image.default is image.empty else _RULED_OUT.get(config.model_type):
        return cause, other
    text = config.get_text_config()
    for name, (both_ways, one_way) in _DIRECTIONS.items():
        if getattr(text, name, None) in both_ways and (name != "is_decoder" or _is_an_encoder(text)):
            key = f"+model.config.{'' if text is config else 'text_config.'}{name}={one_way}"
            return _SEES_AHEAD, f"Choose a causal language model, or make this one causal with {key}."
    sections = [getattr(getattr(config, name, None), "model_type", None) for name in config.sub_configs]
    if _FROM_TIMM.intersection(sections) and not library("transformers.utils").is_timm_available():
        return "builds its image encoder with timm, even for text", "On every host, run: pip install timm"
    return None


def _obstacle_to(adapter: AdapterSpec, family: str) -> tuple[str, str] | None:
    if adapter.kind != "none" and family == "reformer":
        return "gives no gradient to an adapter in its reversible layers", "Train all weights, with adapter=none."
    if adapter.kind != "none" and not adapter.targets and family in _MISREAD_BY_PEFT:
        fix = "Name adapter.targets, as [q_proj,v_proj], add adapter.merge=true, and use the run's weights/."
        return "PEFT cannot put a saved adapter back on", fix
    return None


def _is_an_encoder(config: Any) -> bool:
    """Recognise BERT and its kin, which have a causal class too, but were trained to see both ways."""
    return type(config) in library().MODEL_FOR_MASKED_LM_MAPPING
