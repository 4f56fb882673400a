"""Every key that a format defines is honoured, and any other that could be content is refused."""

import json
import re

import pyarrow as pa
import pytest
import yaml
from pyarrow import feather, parquet

from support import letters
from support.data_files import refusal, write
from support.letters import dataset_of, row, trained, turns

Q, A = turns("Q", "A")
PLAIN = "<|user|>Q<|end|><|assistant|>[[A<|end|>]]"
SYSTEM = f"<|system|>S<|end|>{PLAIN}"
SECOND = "<|user|>Q<|end|><|assistant|>A<|end|><|user|>R<|end|><|assistant|>[[B<|end|>]]"
CALLED = '(f)<|user|>Q<|end|><|assistant|>[[f{"x": null}<|end|>]]<|tool|>T<|end|><|assistant|>[[A<|end|>]]'
THOUGHT = "<|user|>Q<|end|><|assistant|>[[<think>\nR\n</think>\n\nA<|end|>]]"
FUNCTION, CALL = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": None}}
AS_TEXT = CALL | {"arguments": '{"x":null}'}


@pytest.fixture(scope="module")
def model():
    return letters.processor()


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in zip(pairs[::2], pairs[1::2], strict=True)]


def first_answer(**marks):
    return {"messages": [Q, A | marks, *turns("R", "B")]}


def with_call(message, result=None, **tools):
    result = result or {"role": "tool", "tool_call_id": "1", "content": "T"}
    tools = tools or {"tools": [{"type": "function", "function": FUNCTION}]}
    return {"messages": [Q, {"role": "assistant", **message}, result, A], **tools}


FORMATS = {
    "described": (row("Q", "A") | {"id": 7, "source": "web", "createdAt": "2024", "meta": {"a": 1}, "x": None}, PLAIN),
    "ultrachat": (row("Q", "A") | {"prompt": "Q", "prompt_id": "ab"}, PLAIN),
    "system beside messages": (row("Q", "A") | {"system": "S"}, SYSTEM),
    "system twice": ({"system": "S", "messages": [{"role": "system", "content": "S"}, Q, A]}, SYSTEM),
    "two systems": (
        {"system": "S", "messages": [{"role": "system", "content": "Z"}, Q, A]},
        SYSTEM.replace("S", "S\n\nZ"),
    ),
    "system in blocks": (row("Q", "A") | {"system": [{"type": "text", "text": "S"}]}, SYSTEM),
    "developer": ({"messages": [{"role": "developer", "content": "S"}, Q, A]}, SYSTEM),
    "system beside prompt": ({"system": "S", "prompt": "Q", "completion": "A"}, SYSTEM),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A", "system": "S", "text": "# Q\n# A"}, SYSTEM),
    "history": (
        {"instruction": "R", "output": "B", "history": [["Q", "A"]]},
        PLAIN + PLAIN.replace("Q", "R").replace("A", "B"),
    ),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, PLAIN.replace("Q", "Q\n\nC")),
    "completion": ({"prompt": turns("Q", "A", "R"), "completion": turns("", "B")[1:]}, SECOND),
    "kto": ({"prompt": "Q", "completion": "A", "label": True}, PLAIN),
    "gemini": (
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        PLAIN,
    ),
    **{
        key: (first_answer(**{key: value}), SECOND)
        for key, value in (("weight", 0), ("label", False), ("train", False))
    },
    "a mark as text": (first_answer(weight="0"), SECOND),
    "masked": (first_answer(masked=True), SECOND),
    "refusal": ({"messages": [Q, {"role": "assistant", "content": None, "refusal": "A", "annotations": []}]}, PLAIN),
    "segments": ({"segments": [{"label": False, "text": "<s>Q"}, {"label": True, "text": "A</s>"}]}, "<s>Q[[A</s>]]"),
    "openai": (with_call({"content": None, "tool_calls": [{"id": "1", "function": AS_TEXT}]}), CALLED),
    "encoded twice": (with_call({"tool_calls": json.dumps([CALL | {"arguments": json.dumps('{"x":null}')}])}), CALLED),
    "functions": (
        with_call({"function_call": AS_TEXT}, {"role": "function", "name": "f", "content": "T"}, functions=[FUNCTION]),
        CALLED,
    ),
    "anthropic": (
        with_call(
            {"content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": None}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "T"}]}],
            },
            tools=[{"name": "f", "input_schema": {}}],
        ),
        CALLED,
    ),
    "a result that is data": (
        with_call({"tool_calls": [CALL]}, {"role": "tool", "content": {"t": 1}}),
        CALLED.replace("T", '{"t": 1}'),
    ),
    "llama-factory": (
        {
            "conversations": sharegpt("human", "Q", "function_call", json.dumps(CALL), "observation", "T", "gpt", "A"),
            "tools": json.dumps([FUNCTION]),
        },
        CALLED,
    ),
    "text and parallel calls": (
        {"conversations": sharegpt("human", "Q", "gpt", "A", "function_call", json.dumps([CALL, CALL]))},
        PLAIN.replace("A", "A" + 'f{"x": null}' * 2),
    ),
    "gemini with tools": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": None}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"t": 1}}}]},
                {"role": "model", "parts": [{"text": "R", "thought": True}, {"text": "A"}]},
            ],
        },
        CALLED.replace("T", '{"t": 1}').replace("(f)", "(f)<|system|>S<|end|>").replace("[[A", THOUGHT[29:-9]),
    ),
    "an empty result": (with_call({"tool_calls": [CALL]}, {"role": "tool", "content": []}), CALLED.replace("T", "[]")),
    "records with a type": (
        with_call({"tool_calls": [CALL]}, {"role": "tool", "content": [{"type": "text", "text": "t", "page": 3}]}),
        CALLED.replace("T", '[{"type": "text", "text": "t", "page": 3}]'),
    ),
    "turns as an object of lists": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, PLAIN),
    "from pandas": ({"instruction": "Q", "input": float("nan"), "output": "A", "Unnamed: 0": 3}, PLAIN),
    "reasoning beside a completion": ({"prompt": "Q", "reasoning_content": "R", "completion": "A"}, THOUGHT),
    "reasoning beside a call": (
        {"conversations": [Q, {"from": "function_call", "value": json.dumps(CALL), "reasoning_content": "R"}]},
        THOUGHT.replace("A", 'f{"x": null}'),
    ),
    "a summary of reasoning": (
        {"messages": [Q, A | {"content": [{"type": "reasoning", "summary": [{"text": "R"}]}, {"text": "A"}]}]},
        THOUGHT,
    ),
    "reasoning": ({"messages": [Q, A | {"reasoning_content": "R"}]}, THOUGHT),
    "thinking block": (
        {"messages": [Q, A | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]}]},
        THOUGHT,
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_honoured(model, name):
    given, expected = FORMATS[name]
    assert trained([given], model) == [expected]


@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": False}, {"weight": 0}])
def test_a_row_that_is_marked_bad_is_left_out(model, mark):
    dataset = dataset_of([row("Q", "Wrong") | mark, row("Q", "A")], model)
    assert letters.marked(dataset, model.words) == [PLAIN] and "1 left out, for their label" in dataset.notes[0]


@pytest.mark.parametrize(
    ("given", "key"),
    [
        (row("Q", "A") | {"passage": "P"}, "passage"),
        (row("Q", "A") | {"score": 0.1}, "score"),
        (row("Q", "A") | {"source": "word " * 50}, "source"),
        (row("Q", "A") | {"sources": [{"body": "word " * 50}]}, "sources"),
        (row("Q", "A") | {"source": "\u6587" * 100}, "source"),
        ({"task": "Say it in fewer words.", "input": "Q", "output": "A"}, "task"),
        (row("Q", "A") | {"image_path": "a.png"}, "image_path"),
        (row("Q", "A") | {"answerKey": "B"}, "answerKey"),
        (row("Q", "A") | {"prompt": "another"}, "prompt"),
        (row("Q", "A") | {"images": ["a.png"]}, "images"),
        ({"instruction": "Q", "output": "A", "response": "B"}, "response"),
        ({"text": "Good film", "label": 1}, "label"),
        ({"messages": [Q | {"attachment": "P"}, A]}, "attachment"),
        ({"messages": [Q | {"tools": [FUNCTION]}, A]}, "tools"),  # the template reads only a variable of that name
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "train_detail"),
    ],
)
def test_another_key_is_refused_until_it_is_ignored(model, given, key):
    message = refusal(trained, [given], model)
    assert "line 1" in message and "data.columns" in message and f"data.ignore_columns=[{key}]" in message
    assert trained([given], model, ignore_columns=[key])[0] in (PLAIN, "[[Good film</s>]]")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (first_answer(weight=0.5), "`weight` of turn 2 of `messages` is 0.5"),
        ({"messages": [Q | {"train": True}, A]}, "data.train_on=all"),
        (with_call({"tool_calls": [CALL | {"arguments": "{x"}]}), "must be JSON"),
        ({"question": "Q", "answer": "A"}, "data.columns={prompt: question, completion: answer}"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, given, words):
    assert words in refusal(trained, [given], model)


def test_columns_name_the_keys_of_rows_and_of_messages(model):
    given = {"q": "Q", "a": "A", "rules": "S"}
    assert trained([given], model, columns={"prompt": "q", "completion": "a", "system": "rules"}) == [SYSTEM]
    dialog = {"dialog": [{"who": "user", "says": "Q"}, {"who": "bot", "says": "A"}]}
    assert trained([dialog], model, columns={"messages": "dialog", "role": "who", "content": "says"}) == [PLAIN]
    assert "Write {prompt: q}" in refusal(trained, [given], model, columns={"q": "prompt"})
    assert "no row" in refusal(trained, [row("Q", "A")], model, columns={"system": "rules"})
    assert "there is a `prompt` too" in refusal(trained, [given | {"prompt": "P"}], model, columns={"prompt": "q"})


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        ({"instruction": "Q", "passage": "C", "output": "A"}, {}, PLAIN.replace("Q", "Q\n\nC")),
        ({"instruction": "Q", "answer": "A"}, {}, PLAIN),
        (row("Q", "A") | {"context": "S"}, {}, SYSTEM),
        ({"q": "Q", "the answer": "A"}, {"columns": {"prompt": "q"}}, PLAIN),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, {"rows_for": "dpo"}, SYSTEM),
        ({"system": "", "question": "Q", "chosen": "A", "rejected": "B"}, {"rows_for": "dpo"}, PLAIN),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, {"rows_for": "dpo"}, "Q[[A</s>]]"),
    ],
)
def test_the_columns_that_a_refusal_suggests_work(model, given, options, expected):
    advice = re.search(r"'data.columns=(.*?)'", refusal(trained, [given], model, **options))[1]
    assert trained([given], model, **options | {"columns": yaml.safe_load(advice)})[0] == expected


def test_reasoning_can_be_named_and_left_out_in_rows_of_texts(model):
    given, columns = {"prompt": "Q", "cot": "R", "response": "A"}, {"reasoning_content": "cot"}
    assert trained([given], model, columns=columns) == [THOUGHT]
    inline = {"instruction": "Q", "output": "<think>R</think>A", "history": [["Q", "<think>R</think>A"]]}
    assert trained([inline], model, ignore_columns=["reasoning_content"]) == [PLAIN * 2]


def test_tables_as_datasets_and_pandas_write_them(tmp_path, model):
    import datasets

    rows = [FORMATS[name][0] for name in ("anthropic", "openai", "a result that is data")]
    rows = [own | {"tools": [FUNCTION]} for own in rows]
    message = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": datasets.Json()}
    for number, kind in enumerate((message | {"tool_call_id": datasets.Value("string")}, datasets.Json())):
        features = datasets.Features(messages=datasets.List(kind), tools=datasets.Json())
        table = datasets.Dataset.from_list(rows, features)
        table.to_parquet(tmp_path / f"{number}.parquet")
        table.save_to_disk(tmp_path / str(number))
        assert trained([tmp_path / f"{number}.parquet", tmp_path / str(number)], model) == trained(rows, model) * 2
    feather.write_feather(
        pa.table({"instruction": ["Q"], "input": [float("nan")], "output": ["A"]}), tmp_path / "a.arrow"
    )
    assert trained(tmp_path / "a.arrow", model) == [PLAIN]


def test_a_message_keeps_a_key_that_the_template_reads():
    model = letters.processor(letters.template("{{ m.mood }}{{ m.content }}"))
    assert trained([{"messages": [Q | {"mood": "!"}, A]}], model) == [PLAIN.replace("Q", "!Q")]


def test_a_table_does_not_give_one_call_the_arguments_of_another(tmp_path, model):
    rows = [
        {"messages": [Q | {"tool_calls": None}, A | {"tool_calls": [CALL | {"arguments": {key: 1}}]}]} for key in "xy"
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert trained(tmp_path / "a.parquet", model) == [PLAIN.replace("A", f'Af{{"{key}": 1}}') for key in "xy"]


def test_a_key_that_stands_twice_is_refused(tmp_path, model):
    file = write(tmp_path / "a.jsonl", '{"prompt": "Q", "completion": "A", "prompt": "R"}')
    assert "line 1: an object has `prompt` twice" in refusal(trained, file, model)


def test_training_on_all_spares_a_turn_of_weight_zero(model):
    assert trained([first_answer(weight=0)], model, train_on="all") == [
        "[[<|user|>Q<|end|><|assistant|>]]A<|end|>[[<|user|>R<|end|><|assistant|>B<|end|>]]"
    ]
    given = {"messages": [{"role": "system", "content": "0 S", "train": False}, Q | {"train": True}, A]}
    assert trained([given], model, train_on="all") == [
        "[[<|system|>]]0 S<|end|>[[<|user|>Q<|end|><|assistant|>A<|end|>]]"
    ]
