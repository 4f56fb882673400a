"""Each field of a GenerationConfig acts as in transformers, or is refused by name."""

import json
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.config.schema import GenerateSpec
from stagewise.generation import sampler
from stagewise.generation import settings as fields
from stagewise.generation.sampler import Sampler, draw
from stagewise.generation.settings import settings_for, settings_for_bytes

from support.chats import open_model, save_chat_model

PROMPT = [4, 12, 13, 12, 2, 5]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Return a model, and a tokenizer of letters, since transformers finds stop strings only with real spelling."""
    model, _ = open_model(save_chat_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=False))
    letters = library("tokenizers").models.BPE({chr(97 + token): token for token in range(model.config.vocab_size)}, [])
    tokenizer = library("tokenizers").Tokenizer(letters)
    tokenizer.decoder = library("tokenizers").decoders.Fuse()
    return model, library().TokenizersBackend(tokenizer_object=tokenizer)


def source_with(opened, **changes):
    """Return what `settings_for` reads of a pretrained model, with a config that has been through its file."""
    model, tokenizer = opened
    config = library().GenerationConfig.from_dict(json.loads(json.dumps({"eos_token_id": 2} | changes)))
    template = types.SimpleNamespace(decode=lambda tokens, **_: tokenizer.decode(tokens, skip_special_tokens=True))
    parts = {"key": "model.name=M", "task": "causal_lm", "positions": 64, "template": template}
    return types.SimpleNamespace(config=model.config, tokenizer=tokenizer, generation_config=config, **parts)


@torch.no_grad()
def ours(model, settings):
    chooser, tokens = Sampler([0], **settings.for_sampler(PROMPT)), []
    while not (tokens and settings.finish_reason(PROMPT, tokens, 1.0)):
        tokens.append(chooser.choose(model(torch.tensor([PROMPT + tokens])).logits[0, -1]))
    return tokens


def theirs(opened, source, **options):
    options |= {"generation_config": source.generation_config, "tokenizer": opened[1], "return_dict_in_generate": True}
    return opened[0].generate(torch.tensor([PROMPT]), **options)


def cases(usual, words):
    """Return settings that each change `usual`, the greedy answer."""
    return [
        *({"repetition_penalty": 9.0}, {"encoder_repetition_penalty": 9.0}, {"no_repeat_ngram_size": 1}),
        *({"suppress_tokens": usual[2:3]}, {"begin_suppress_tokens": usual[:1]}, {"bad_words_ids": [usual[1:3]]}),
        *({"sequence_bias": [[usual[:2], -50.0]]}, {"forced_eos_token_id": 2}, {"eos_token_id": [2, usual[3]]}),
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[12], 50.0], [[20], 25.0]]},
        *(
            {"eos_token_id": usual[1], "min_length": 10},
            {"eos_token_id": usual[1], "min_new_tokens": 3, "min_length": 17},
        ),
        *({"exponential_decay_length_penalty": [1, 3.0]}, {"watermarking_config": {"bias": 9.0}}),
        *({"max_new_tokens": 3}, {"max_new_tokens": None, "max_length": 9, "forced_eos_token_id": 2}),
        *({"stop_strings": [words[3] + words[4]]}, {"max_time": 1e-9}),
    ]


def test_greedy_answers_are_those_of_transformers(opened):
    usual = ours(opened[0], settings_for(GenerateSpec(max_new_tokens=12), source_with(opened), ()))
    assert len(usual) == 12
    for changes in cases(usual, opened[1].convert_ids_to_tokens(usual)):
        source = source_with(opened, **{"max_new_tokens": 12} | changes)
        answer = ours(opened[0], settings_for(GenerateSpec(), source, ()))
        assert answer == theirs(opened, source).sequences[0, len(PROMPT) :].tolist(), changes
        assert answer != usual, changes


@pytest.mark.parametrize(
    "changes",
    [
        {"top_k": 3},
        {"top_p": 0.5},
        {"min_p": 0.3},
        {"top_h": 0.4},
        {"typical_p": 0.4},
        {"epsilon_cutoff": 0.05},
        {"eta_cutoff": 0.5},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_probabilities_of_transformers(opened, monkeypatch, changes):
    source = source_with(opened, **{"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 1} | changes)
    expected, seen = theirs(opened, source, output_scores=True).scores[0][0].softmax(0), []
    monkeypatch.setattr(sampler, "draw", lambda shares, *_: seen.append(shares.float()) or 0)
    greedy = settings_for(GenerateSpec(), source, ())
    assert ours(opened[0], greedy) == [int(opened[0](torch.tensor([PROMPT])).logits[0, -1].argmax())]
    assert "generate.temperature=0.7" in greedy.notes[0]
    ours(opened[0], settings_for(GenerateSpec(temperature=0.7), source, ()))
    torch.testing.assert_close(seen, [expected])
    assert (expected == 0).any()


@given(st.integers(0, 99), st.floats(0, 1, exclude_max=True), st.sampled_from([1.0, 0.9, 0.2]))
def test_a_draw_follows_the_ranked_probabilities(seed, number, top_p):
    shares = (3 * torch.randn(3000, generator=torch.Generator().manual_seed(seed))).double().round().softmax(0)
    ranked, tokens = shares.sort(descending=True, stable=True)
    sums = ranked[ranked.cumsum(0) - ranked < top_p].cumsum(0)
    assert draw(shares, number, top_p) == tokens[torch.searchsorted(sums, number * sums[-1])]


@pytest.mark.parametrize("logit", [torch.nan, -torch.inf])
def test_nothing_is_drawn_from_probabilities_that_are_no_numbers(logit):
    with pytest.raises(StagewiseError, match="no token can be drawn"):
        Sampler([0], temperature=1.0).choose(torch.full((5,), logit))


def test_every_field_has_its_place():
    groups = fields.FOR_LOGITS, fields.FOR_SAMPLING, fields.FOR_ENDS, fields.WITH_OWN_KEY, fields.WITHOUT_EFFECT
    placed = {name for group in (*groups, fields.SWITCHED_OFF_BY) for name in group}
    assert {name for name in vars(library().GenerationConfig()) if not name.startswith("_")} <= placed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("guidance_scale", 2.0),
        ("penalty_alpha", 0.6),
        ("token_healing", True),
        ("dola_layers", "low"),
        ("cache_implementation", "quantized"),
    ],
)
def test_other_ways_of_decoding_are_refused_until_they_are_switched_off(opened, name, value):
    source = source_with(opened, **{"num_beams": 1, "num_return_sequences": 1, name: value})
    with pytest.raises(StagewiseError, match=rf"has {name}=.*\+generate.config.{name}=null"):
        settings_for(GenerateSpec(), source, ())
    assert settings_for(GenerateSpec(config={name: None}), source, ()).config == {}
    assert settings_for(GenerateSpec(), source, (), strict=False).config == {}
    with pytest.raises(StagewiseError, match=rf"generate.config has {name}="):
        settings_for(GenerateSpec(config={name: value}), source_with(opened), (), strict=False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"repetition_penality": 2}, "Did you mean 'repetition_penalty'"),
        ({"do_sample": True}, "set generate.temperature"),
        ({"repetition_penalty": -1.0}, "refuses its generation settings"),
        ({"bad_words_ids": [[10**6]]}, "refuses its generation settings"),
        ({"max_new_tokens": 3}, "set generate.max_new_tokens"),
        ({"eos_token_id": "<end>"}, "must be the numbers of tokens"),
        ({"eos_token_id": [2, 10**6]}, "must be the numbers of tokens"),
        ({"max_time": "long"}, "refuses its generation settings"),
    ],
)
def test_bad_settings(opened, config, message):
    with pytest.raises(StagewiseError, match=message):
        settings_for(GenerateSpec(config=config), source_with(opened), ())


@given(st.text("abé€", max_size=9), st.lists(st.text("abé€", min_size=1, max_size=3), max_size=2))
def test_what_is_streamed_is_never_taken_back(text, stop):
    settings, tokens, shown = settings_for_bytes(GenerateSpec(stop=tuple(stop)), 8), [], []
    for token in text.encode():
        tokens.append(token)
        if settings.finish_reason([0], tokens, 0.0):
            break
        shown.append(settings.text(tokens, is_finished=False))
    final = settings.text(tokens)
    assert all(map(final.startswith, shown))
    assert not any(own in final for own in stop)
    assert final == text or text.removeprefix(final).startswith(tuple(stop))
