"""Whatever is shared, decoded or packed together, a sequence gets the logits that transformers gives it alone."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from stagewise.common.extras import library
from stagewise.data.packing import packed_input, spanned_input
from stagewise.generation.slots import CachedTokens
from stagewise.huggingface.build import from_config
from stagewise.huggingface.head import Head
from stagewise.huggingface.kv_cache import KVCache

LIMIT = 6
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 9.0, 16.0], "factor": 4.0}
LONGROPE |= {"rope_theta": 1e4, "original_max_position_embeddings": LIMIT}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
KINDS = {
    "plain": ("llama", {}),
    "window and cap": ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 2.0}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": LIMIT}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 7, "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3}
PROMPTS = st.lists(st.integers(1, 2), min_size=1, max_size=10)


@functools.cache
def models(kind):
    """Return transformers' own model, and ours for padded and for packed input."""
    family, changes = KINDS[kind]
    config = library().AutoConfig.for_model(family, **SIZES | changes)
    torch.manual_seed(0)
    ours = [from_config("causal_lm", config.to_json_string(use_diff=False), packed) for packed in (False, True)]
    theirs = library().AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for model in ours:
        model.load_state_dict(theirs.state_dict())
    return [model.eval().requires_grad_(False) for model in (theirs, *ours)]


def alone(model, tokens):
    model(torch.tensor([[1]]))  # dynamic rope remembers the longest call until a short one comes
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.parametrize("kind", ["plain", "window and cap", "longrope"])
@settings(max_examples=15, deadline=None)
@given(passes=st.lists(st.dictionaries(st.integers(0, 3), st.none() | PROMPTS, min_size=1), min_size=2, max_size=5))
def test_any_order_of_prefills_and_decode_steps(kind, passes):
    theirs, _, packed = models(kind)
    cached, texts = CachedTokens(packed.config), {}
    with KVCache().in_use():
        for prompts in passes:
            decoded = sorted(slot for slot, prompt in prompts.items() if not prompt and slot in texts)
            new = {slot: prompt or [1, 2] for slot, prompt in prompts.items() if slot not in decoded}
            texts |= {slot: [*texts[slot], 1] for slot in decoded} | new
            spans = [*(cached.decode(slot, 1) for slot in decoded), *map(cached.prefill, new, new.values())]
            tokens = torch.tensor([token for span in spans for token in cached.of(span)])
            expected = torch.stack([alone(theirs, texts[span.slot])[-1] for span in spans])
            logits = Head(packed).logits(packed(**spanned_input(tokens, spans)))
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def test_a_compiled_layer_attends_in_training_and_with_a_cache():
    theirs, _, packed = models.__wrapped__("plain")
    packed.model.layers[0].compile(backend="eager")
    tokens, expected = torch.tensor([1, 2, 3]), alone(theirs, [1, 2, 3])[-1:]
    with KVCache().in_use():
        for input in (packed_input([tokens]), spanned_input(tokens, [(3, 0, 0, 0)])):
            torch.testing.assert_close(Head(packed).logits(packed(**input)), expected, atol=2e-4, rtol=0)


def test_a_shared_prefix_is_computed_once():
    cached = CachedTokens(models("plain")[0].config)
    prompts = [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5, 6, 1], [2, 1]]
    assert [cached.prefill(slot, prompt).length for slot, prompt in enumerate(prompts)] == [4, 1, 2, 1, 2]


def test_dynamic_rope_decodes_as_transformers_does():
    theirs, _, packed = models("dynamic")
    prompts, cached, expected = [[1, 2, 3], [1, 2, 3, 4, 5, 6, 1, 2]], CachedTokens(packed.config), []
    for prompt in prompts:
        theirs(torch.tensor([[1]]))
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        expected.append(torch.cat(theirs.generate(torch.tensor([prompt]), **options).logits))
    spans = list(map(cached.prefill, range(2), prompts))
    with KVCache().in_use():
        for wanted in torch.stack(expected, 1):
            tokens = torch.tensor([token for span in spans for token in cached.of(span)])
            torch.testing.assert_close(
                Head(packed).logits(packed(**spanned_input(tokens, spans))), wanted, atol=2e-4, rtol=0
            )
            spans = list(map(cached.decode, range(2), wanted.argmax(1).tolist()))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_long_sequence_does_not_change_those_beside_it(kind):
    theirs, padded, packed = models(kind)
    sequences = [torch.arange(length) % 6 + 1 for length in (LIMIT + 5, LIMIT, LIMIT + 1, 3)]
    expected = torch.cat([alone(theirs, sequence.tolist()) for sequence in sequences])
    logits = Head(packed).logits(packed(**packed_input(sequences, torch.arange(len(expected)))))
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    tokens = pad_sequence(sequences, batch_first=True)
    logits = padded(input_ids=tokens, attention_mask=(tokens > 0).long()).logits
    torch.testing.assert_close(logits[tokens > 0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_padding_on_the_left_gives_transformers_logits(kind):
    theirs, padded, _ = models(kind)
    tokens = torch.tensor([[0, 0, 1, 2, 3]])
    theirs(tokens[:, -1:])  # so that dynamic rope forgets earlier calls
    ours, expected = (model(input_ids=tokens, attention_mask=(tokens > 0).long()).logits for model in (padded, theirs))
    torch.testing.assert_close(ours[:, 2:], expected[:, 2:], atol=2e-4, rtol=0)
