"""The tokens that are trained are those that generating would see and produce."""

import base64
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.data.chats.conversation import Chat
from stagewise.data.prompts import Prompts
from stagewise.errors import StagewiseError
from stagewise.huggingface.chat_template import TEMPLATE_FILE, ChatTemplate, saved_template
from stagewise.huggingface.tokenizer import open_tokenizer

from support import letters
from support.data_files import refusal, write
from support.letters import CALLS, dataset_of, processor, row, sequences, template, trained, turns

Q, A = turns("Q", "A")
ASKED = "<|user|>Q<|end|><|assistant|>"
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": "y"}}}]}
RESULT = {"role": "tool", "content": "T"}
STRIPS = "{{ m.content.split('</think>')[-1] }}"
OTHER_TAGS = "{{ m.content.split('</thought>')[-1] }}"
BY_KEY = "{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}{{ m.content }}"
AS_BLOCK = (
    "{{ m.content if m.content is string else '[THINK]' + m.content[0].thinking + '[/THINK]' + m.content[1].text }}"
)
SWITCHED = template(STRIPS, "{% if not enable_thinking %}<think></think>{% endif %}")


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (template(prompt="<think></think>"), "A", "<think></think>[[A<|end|>]]"),
        (template(STRIPS), "<think>R</think>A", "[[<think>R</think>A<|end|>]]"),
        (template(STRIPS), "Close it with </think>.", "[[Close it with </think>.<|end|>]]"),
        (template(STRIPS, "<think>"), "<think>R</think>A", "<think>[[R</think>A<|end|>]]"),
        (template(STRIPS, "<think>"), "R</think>A", "<think>[[R</think>A<|end|>]]"),
        (template(STRIPS, "<think>"), "A", "<think>[[</think>A<|end|>]]"),
        (template(OTHER_TAGS), "<thought>R</thought>A", "[[<thought>R</thought>A<|end|>]]"),
        (template(OTHER_TAGS), "Close it with </thought>.", "[[Close it with </thought>.<|end|>]]"),
        (template(OTHER_TAGS, "<thought>"), "<thought>R</thought>A", "<thought>[[R</thought>A<|end|>]]"),
        (template(OTHER_TAGS, "<thought>"), "A", "<thought>[[</thought>A<|end|>]]"),
        (template(BY_KEY, "[THINK]"), "A", "[THINK][[[/THINK]A<|end|>]]"),
        (template(AS_BLOCK), "<think>R</think>A", "[[[THINK]R[/THINK]A<|end|>]]"),
        (template(end="<|end|>{{ '\\n' if loop.index > 1 }}"), "A", "[[A<|end|>]]"),
        (template() + "{{ eos_token if not add_generation_prompt }}", "A", "[[A<|end|>]]"),
        (template().replace("add_generation_prompt", "true"), "A", "[[A<|end|>]]"),
    ],
)
def test_an_answer_is_what_generating_would_produce(text, answer, expected):
    assert trained([row("Q", answer)], processor(text)) == [ASKED + expected]


def test_a_turn_ends_with_the_next_role_or_else_with_the_end_token():
    dataset = dataset_of([{"messages": [Q, CALL, RESULT, A, Q, A]}], model := processor(template(end="")))
    assert letters.marked(dataset, model.words) == [
        '<|user|>Q<|assistant|>[[f{"x": "y"}<|tool|>]]T<|assistant|>[[A<|user|>]]Q<|assistant|>[[A<|user|>]]'
    ]
    assert model.words.convert_ids_to_tokens(dataset.fitted["end_tokens"]) == ["<|user|>", "<|tool|>"]
    wordy = "{% for m in messages %}{{ m.role }}: {{ m.content + '\\n' }}{% endfor %}"
    wordy += "{{ 'assistant:' if add_generation_prompt }}"
    assert trained([row("Q", "A")], processor(wordy)) == ["user: Q\nassistant:[[ A</s>]]"]


def test_a_published_model_stops_only_where_transformers_would():
    model = processor()
    fitted, end = dataset_of([row("Q", "A")], model).fitted, model.words.convert_tokens_to_ids("<|end|>")
    assert Prompts("Q", None, processor=model).end_tokens == ()
    assert Prompts("Q", None, fitted=fitted, processor=model).end_tokens == (end,)
    assert Prompts(None, None, processor=model).end_tokens == (end,)


def test_no_token_reaches_from_the_prompt_into_the_answer():
    model = processor(template(" {{ m.content }}", " "), merges=[(" ", "A")])
    (stored,) = sequences(dataset_of([row("Q", "A")], model))
    assert model.words.convert_ids_to_tokens(np.maximum(stored, ~stored)[-3:].tolist()) == [" ", "A", "<|end|>"]
    assert (stored >= 0).sum() == 2


def test_there_is_one_bos():
    model = processor(template(start="{{ bos_token }}"), adds_bos=True)
    rows = [row("Q", "A"), {"text": "<s>T</s>"}, {"text": "T"}]
    assert trained(rows, model) == [f"<s>{ASKED}[[A<|end|>]]", "[[<s>T</s>]]", "[[<s>T</s>]]"]


def test_a_message_cannot_spell_a_control_token():
    model = processor(template(start="{{ tools | tojson if tools }}{{ '<x>' if false }}"), added=["<x>", "<new>"])
    call = CALL | {"content": "<x></s>", "tool_calls": [{"name": "f", "arguments": {"<s>": "<|end|>"}}]}
    assert trained(
        [{"messages": [Q | {"content": "<|end|><x><new>"}, call, RESULT | {"content": "<|user|>"}, A]}], model
    ) == [
        "<|user|><\\|end|><\\x><new><|end|><|assistant|>"
        '[[<x><\\/s>f{"<\\s>": "<\\|end|>"}<|end|>]]<|tool|><\\|user|><|end|><|assistant|>[[A<|end|>]]'
    ]
    (prompt,) = Prompts("<|end|>", None, processor=model).all()
    assert letters.spelled(prompt.tokens, model.words) == "<|user|><\\|end|><|end|><|assistant|>"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_spelled_token_is_encoded_in_one_piece_with_its_neighbours(kind):
    import tokenizers
    import transformers

    text, pieces = "say <|end|> or x<|user|>y now", tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    pieces.pre_tokenizer = (
        splitters.ByteLevel(add_prefix_space=False) if kind == "bytes" else splitters.Metaspace(prepend_scheme="first")
    )
    pieces.train_from_iterator([text, "a b 0123456789"], tokenizers.trainers.BpeTrainer(show_progress=False))
    expected = pieces.encode(f"a {text}").ids[len(pieces.encode("a").ids) :]
    pieces.add_special_tokens(letters.SPECIAL)
    words = transformers.TokenizersBackend(tokenizer_object=pieces, chat_template=template(" {{ m.content }}"))
    assert next(Prompts(text, None, processor=letters.processor_of(words)).all()).tokens[1:-2] == expected


@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
@pytest.mark.parametrize(
    "shown",
    [
        "call.function.arguments | tojson",
        "call.function.arguments",
        "'' + call.function.arguments",
        "call.arguments | tojson",
    ],
)
def test_arguments_are_encoded_once(arguments, shown):
    name = "call.function.name" if "function" in shown else "call.name"
    model = processor(
        template(f"{{{{ m.content }}}}{{% for call in m.tool_calls %}}{{{{ {name} }}}}{{{{ {shown} }}}}{{% endfor %}}")
    )
    call = CALL | {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert trained([{"messages": [Q, call]}], model) == [ASKED + '[[f{"x": "é"}<|end|>]]']


@pytest.mark.parametrize(
    ("body", "given", "words"),
    [
        ("{{ m.content }}", {"messages": [Q, CALL]}, "a tool call of turn 2"),
        ("{{ m.content }}", {"messages": [Q, CALL | {"weight": 0}, RESULT, A]}, "a tool call of turn 2"),
        (
            CALLS + "{{ m.content if not m.tool_calls }}",
            {"messages": [Q, CALL | {"content": "A"}]},
            "the text of turn 2",
        ),
        (CALLS + "{{ m.content if m.role != 'tool' }}", {"messages": [Q, CALL, RESULT, A]}, "turn 3 (tool)"),
        ("{{ m.content.split('Final:')[-1] }}", row("Q", "R Final: A"), "a part of the text of turn 2"),
        ("{{ m.content }}", row("Q", "A") | {"tools": [{"name": "f"}]}, "`tools`"),
        ("{{ m.content }}", row("Q", "A") | {"documents": [{"text": "D"}]}, "`documents`"),
    ],
)
def test_what_a_template_leaves_out_is_refused(body, given, words):
    assert f"the chat template leaves out {words}" in refusal(trained, [given], processor(template(body, start="")))


def test_a_template_with_no_system_role_gets_it_with_the_question():
    model = processor(template("{{ raise_exception('No system') if m.role == 'system' else m.content }}"))
    assert trained([row("Q", "A") | {"system": "S"}], model) == [ASKED.replace("Q", "S\n\nQ") + "[[A<|end|>]]"]


def test_reasoning_needs_a_prompt_that_allows_it():
    model, thought, bare = processor(SWITCHED), row("Q", "<think>R</think>A"), [ASKED + "<think></think>[[A<|end|>]]"]
    assert "data.template_kwargs={enable_thinking: true}" in refusal(trained, [thought], model)
    expected = [ASKED + "[[<think>R</think>A<|end|>]]"]
    assert trained([thought], model, template_kwargs={"enable_thinking": True}) == expected
    own = thought | {"chat_template_kwargs": {"enable_thinking": True}}
    assert trained([own], model, template_kwargs={"enable_thinking": False}) == expected
    assert trained([thought], model, template_kwargs={"enable_thinking": False}) == bare
    assert trained([thought], model, ignore_columns=["reasoning_content"]) == bare
    assert "no such variable" in refusal(trained, [thought], model, template_kwargs={"thinks": True})


def test_reasoning_has_the_templates_form_where_a_row_switches_it_on():
    model = processor(
        template("{{ '[R]' + m.reasoning_content + '[/R]' if enable_thinking and m.thinking }}{{ m.content }}")
    )
    given = {"messages": [Q, A | {"reasoning_content": "R"}], "chat_template_kwargs": {"enable_thinking": True}}
    assert trained([given], model) == [ASKED + "[[[R]R[/R]A<|end|>]]"]


@pytest.mark.parametrize("body", [CALLS + "{{ m.content }}", CALLS + "{{ m.content if not m.tool_calls }}"])
def test_reasoning_comes_before_the_call_that_it_leads_to(body):
    given = {"messages": [Q, CALL | {"reasoning_content": "R"}, RESULT, A]}
    first, second = trained([given], processor(template(body)))
    assert first == ASKED + '[[<think>\nR\n</think>\n\nf{"x": "y"}<|end|>]]' and second.endswith("[[A<|end|>]]")


def test_a_run_keeps_its_template_and_its_settings(tmp_path):
    model, file = processor(), write(tmp_path / "mine.jinja", template(start="{{ greeting }}"))
    fitted = dataset_of([row("Q", "A")], model, template=str(file), template_kwargs={"greeting": "it's\n"}).fitted
    file.unlink()
    expected = f"it's\n{ASKED}"
    assert trained([row("Q", "A")], model, template=str(file), fitted=fitted) == [expected + "[[A<|end|>]]"]
    assert (
        letters.spelled(next(Prompts("Q", None, fitted=fitted, processor=model).all()).tokens, model.words) == expected
    )
    saved = saved_template(fitted, lambda: model.template)[TEMPLATE_FILE]
    assert (
        model.words.apply_chat_template([Q], chat_template=saved, add_generation_prompt=True, tokenize=False)
        == expected
    )
    assert "no such file" in refusal(trained, [row("Q", "A")], model, template=str(file))


def test_a_tokenizer_with_a_template_for_tools():
    model = processor({"default": template(start="\nD") + "\n", "tool_use": template() + "\n"})
    assert trained([row("Q", "A"), row("Q", "A") | {"tools": [{"name": "f"}]}], model) == [
        f"{start}{ASKED}[[A<|end|>]]" for start in ("\nD", "(f)")
    ]


def test_only_the_start_of_a_long_chat_is_encoded(monkeypatch):
    model, sizes = processor(), []
    encode = type(model.words).__call__
    monkeypatch.setattr(
        type(model.words), "__call__", lambda self, text, **more: sizes.append(len(text)) or encode(self, text, **more)
    )
    long = "word " * 100_000
    rows = [row("Q", long), row(long, "A"), {"text": long}]
    assert trained(rows, model, length=9) == [ASKED + "[[word ]]", "[[word word]]"] and max(sizes) < 2000


@pytest.mark.parametrize("strips", [{}, {"lstrip": True}, {"rstrip": True}])
@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_turn_is_encoded_once_and_as_in_the_whole_chat(strips, scheme, monkeypatch):
    import tokenizers

    words, sizes = letters.tokenizer(template(" {{ m.content }} "), merges=[(" ", "a")]), []
    words.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(" ", scheme)
    words.add_tokens([tokenizers.AddedToken("<|end|>", special=True, normalized=False, **strips)], special_tokens=True)
    chats = [row(*[text * 20] * 20) for text in ("a b", "b a")]
    expected = [words.apply_chat_template(own["messages"], return_dict=False) for own in chats]
    encode = type(words).__call__
    monkeypatch.setattr(
        type(words), "__call__", lambda self, text, **more: sizes.append(len(text)) or encode(self, text, **more)
    )
    found = sequences(dataset_of(chats, letters.processor_of(words)))
    assert [np.maximum(own, ~own).tolist() for own in found] == expected and sum(sizes) < 8000


def test_a_tekken_file_is_a_tokenizer(tmp_path):
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    vocabulary = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "default_vocab_size": 263, "default_num_special_tokens": 6, "version": "v7"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(own).decode()} for rank, own in enumerate(vocabulary)],
        "special_tokens": [{"rank": rank, "token_str": own, "is_control": True} for rank, own in enumerate(special)],
    }
    write(tmp_path / "tekken.json", json.dumps(tekken))
    turn = "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}"
    write(tmp_path / TEMPLATE_FILE, "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}")
    (stored,) = sequences(dataset_of([row("Hi", "</s>")], letters.processor_of(open_tokenizer(tmp_path))))
    assert stored.tolist() == [~1, ~3, ~262, ~4, *(6 + byte for byte in b"</s>"), 2]


# How a drawn template shows an answer's reasoning.
REASONING = {
    "as it is": "{{ m.content }}",
    "never": STRIPS,
    "in the last turn": "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
    "by its key": "{{ '<think>' + m.thinking + '</think>' if m.thinking and loop.last }}{{ m.content }}",
}
ARGUMENTS = ["call.function.arguments | tojson", "call.function.arguments", "'' + call.function.arguments"]
TEXTS = st.lists(st.sampled_from(["a", "b c", "é", "<|end|>", "<|user|>", "</s>"]), min_size=1, max_size=3).map("".join)
ANSWERS = st.fixed_dictionaries(
    {
        "text": TEXTS,
        "reasoning": st.none() | TEXTS,
        "calls": st.booleans(),
        "weight": st.sampled_from([1, 1, 0]),
        "reply": TEXTS,
    }
)


@settings(max_examples=150)
@given(
    st.sampled_from(list(REASONING)),
    st.sampled_from(ARGUMENTS),
    st.sampled_from(["<|end|>", "<|end|>{{ '\\n' }}", ""]),
    st.sampled_from(["", "<think>", "<think></think>"]),
    st.sampled_from(["", "{{ bos_token }}", "{{ messages | length }}"]),
    st.lists(ANSWERS, min_size=1, max_size=3),
)
def test_each_answer_is_trained_after_the_prompt_that_generating_builds(
    reasoning, arguments, end, prompt, start, drawn
):
    calls = CALLS.replace(ARGUMENTS[0], arguments)
    model = processor(
        template(REASONING[reasoning] + calls, prompt, end, start), special=["<think>", "</think>"], adds_bos=True
    )
    messages, expected, prompts = [Q], [], Prompts(None, None, processor=model)

    def as_text(text):
        return text.replace("<", "<\\")

    for own in drawn:
        thought = None if prompt == "<think></think>" else own["reasoning"]
        answer = {"role": "assistant", "content": f"<think>{thought}</think>" * bool(thought) + own["text"]}
        answer |= {"weight": own["weight"]} | ({"tool_calls": CALL["tool_calls"]} if own["calls"] else {})
        reply = {"role": "tool" if own["calls"] else "user", "content": own["reply"]}
        context = prompts.of_messages(messages).tokens
        if not any("<" in message["content"] or "tool_calls" in message for message in messages):
            assert context == model.words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        opening = "<think>" * bool(thought and not prompt) + (
            f"{as_text(thought or '')}</think>" if thought or prompt == "<think>" else ""
        )
        text = opening + as_text(own["text"]) + 'f{"x": "y"}' * own["calls"] + (end[:7] or f"<|{reply['role']}|>")
        expected += [(context, text)] * own["weight"]
        messages += [answer, reply]
    if expected:
        assert trained_answers(dataset_of([{"messages": messages}], model), model.words) == expected


def trained_answers(dataset, words):
    """Each run of trained tokens as text, with the tokens before it."""
    found = []
    for stored in sequences(dataset):
        tokens, edges = np.maximum(stored, ~stored).tolist(), np.flatnonzero(np.diff([0, *(stored >= 0), 0]))
        found += [(tokens[:start], letters.spelled(tokens[start:end], words)) for start, end in edges.reshape(-1, 2)]
    return found


def published(name):
    """A model's own template, which TRL ships, with a tokenizer that has its tags as tokens."""
    text = Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text("utf-8")
    tags = sorted({*re.findall(r"<[|\uff5c][^\s<>'\"{}+]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", text), "<|end|>"})
    return processor(text, special=tags, added=["<think>", "</think>"] * ("<think>" in text))


THOUGHT = A | {"reasoning_content": "R"}
QWEN_CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "y"}}\n</tool_call><|im_end|>'
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("llama3_1", CALL, '{"name": "f", "parameters": {"x": "y"}}<|eot_id|>'),
        ("qwen2_5", CALL, QWEN_CALL),
        ("qwen3", THOUGHT, "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3_5_think", THOUGHT, "R\n</think>\n\nA<|im_end|>"),
        ("gemma", A, "A<end_of_turn>"),
        ("gemma4_v7", A, "A<turn|>"),
        ("gemma4_v4", A | {"content": "<|channel>thought\n\n<channel|>A"}, "A<turn|>"),
        ("mistral_medium_3_5", A | {"content": "[THINK]R[/THINK]A"}, "[THINK]R[/THINK]A</s>"),
        ("mistral", A, " A</s>"),
        ("deepseek_r1_distill", THOUGHT, f"R\n</think>\n\nA{DEEPSEEK_END}"),
        ("glm4_7", A, "</think>A<|user|>"),
        ("glm4_7", CALL, "</think><tool_call>f<arg_key>x</arg_key><arg_value>y</arg_value></tool_call><|observation|>"),
        ("phi3", A, "A<|end|>"),
        (
            "gptoss",
            THOUGHT,
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
        ("gptoss", CALL, ' to=functions.f<|channel|>commentary json<|message|>{"x": "y"}<|call|>'),
    ],
)
def test_published_templates(name, answer, expected):
    model, messages = published(name), [*turns("P", "B"), Q]
    dataset = dataset_of([{"messages": [*messages, answer]}], model)
    context = model.words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert trained_answers(dataset, model.words)[-1] == (context, expected)
    assert sequences(dataset)[-1][-1] in dataset.fitted["end_tokens"]


def test_a_template_that_does_not_compile_is_refused():
    with pytest.raises(StagewiseError, match="the chat template refuses it"):
        ChatTemplate(letters.tokenizer(), "", text="{% for m in messages %}").turns(Chat([Q]))
