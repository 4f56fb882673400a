"""Reading chats, finding their answers, and packing them."""

import json

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import stagewise
from stagewise.config.spec import make_spec
from stagewise.data.chat import chat
from stagewise.data.chats.rows import rows_of
from stagewise.data.prefix_tree import balanced_groups
from stagewise.data.text import text
from stagewise.huggingface.source import PretrainedSource

from support.chats import SPECIAL, TEMPLATE, WORDS, save_chat_model, write_jsonl
from support.data_files import everything, refusal, write

ASKED, ANSWERED = {"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}
ROW = {"messages": [ASKED, ANSWERED]}
RENDERED = "<user> w1 w2 <end> <assistant> W3 <END>"


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    made = {}

    def processor(template=TEMPLATE):
        if template not in made:
            folder = save_chat_model(tmp_path_factory.mktemp("model"), template=template)
            spec = make_spec(stagewise.compose(["model=huggingface", f"model.name={folder}", "data=chat"]))
            made[template] = PretrainedSource(spec.model, spec.data.train, "data.train")
        return made[template]

    return processor


def rendered(path, processor, **options):
    """Each sequence as words, with those that the loss covers in capitals."""
    input, targets = everything(chat(str(path), val_fraction=0, processor=processor, **options))
    lines = []
    for tokens, length, target in zip(input["input_ids"], input["attention_mask"].sum(1), targets, strict=True):
        words = [(SPECIAL + WORDS)[token] for token in (*tokens[:length], target[length - 1].clamp(0))]
        lines.append(
            " ".join(own.upper() if place and target[place - 1] >= 0 else own for place, own in enumerate(words))
        )
    return lines


@pytest.mark.parametrize(
    "row",
    [
        ROW | {"id": 7, "source": None},
        {
            "messages": [
                ASKED | {"content": [{"type": "text", "text": "w1 "}, {"type": "text", "text": "w2"}]},
                ANSWERED,
            ]
        },
        {"conversations": [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]},
        {"instruction": "w1", "input": "w2", "output": "w3"},
        {"prompt": "w1 w2", "completion": "w3"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
    ],
)
def test_each_format_in_each_kind_of_file(tmp_path, processor, row):
    write(tmp_path / "a.jsonl", f"\ufeff{json.dumps(row)}\r\n\r\n")
    write(tmp_path / "b.json", json.dumps([row], indent=2))
    if not isinstance(row.get("messages", [ASKED])[0]["content"], list):  # a column has one type
        parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "c.parquet")
    assert rendered(tmp_path, processor()) == [RENDERED] * len(list(tmp_path.iterdir()))


def test_what_the_loss_covers(tmp_path, processor):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "w9"}}]}
    turns = [{"role": "system", "content": "w0"}, ASKED, call, {"role": "tool", "content": "w8"}, ANSWERED]
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}, {"text": "w4 w5"}])
    assert rendered(file, processor()) == [
        "<system> w0 <end> <user> w1 w2 <end> <assistant> <CALL> W9 <END> <tool> w8 <end> <assistant> W3 <END>",
        "w4 W5 <END>",
    ]
    assert rendered(write_jsonl(file, [ROW]), processor(), train_on="all") == [
        "<user> W1 W2 <END> <ASSISTANT> W3 <END>"
    ]


def test_a_template_that_rewrites_earlier_turns(tmp_path, processor):
    thinking = TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }} {{ m.content }}"
    )
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": ROW["messages"] * 2}])
    first = RENDERED.replace("W3", "<THINK> W3")
    assert rendered(file, processor(thinking)) == [first, f"{RENDERED.lower()} {first}"]


def test_notices(tmp_path, processor):
    long = {"messages": [ASKED, ANSWERED | {"content": "w3 " * 20}]}
    file = write_jsonl(tmp_path / "a.jsonl", [ROW, long, {"messages": [ASKED]}])
    (note,) = chat(str(file), length=9, val_fraction=0, processor=processor()).notes
    assert "3 chats" in note and "1 cut short to 9 tokens" in note and "1 left out, with no answer" in note
    assert "no chat template" in chat(str(file), val_fraction=0, processor=processor(None)).notes[1]
    assert "Did you mean data=chat?" in text(str(file), length=4).warnings[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"messages": [', "this is no JSON"),
        ('{"question": "w1"}', "its keys (question) are of no known format"),
        ('{"messages": [{"role": "robot", "content": ""}]}', 'turn 1 of `messages` has the role "robot"'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Only text can be trained on"),
        ('{"text": "\\ud83d"}', "half a character"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda own: own[:20],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, processor, line, words):
    file = write(tmp_path / "a.jsonl", f"{json.dumps(ROW)}\n\n{line}\n{json.dumps(ROW)}\n")
    message = refusal(chat, str(file), processor=processor())
    assert message.startswith(f"{file}, line 3: ") and words in message


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.integers(), max_size=3), max_size=4),
    st.booleans(),
    st.integers(0, 70_000),
)
def test_rows_come_back_however_they_are_laid_out(tmp_path, rows, as_list, offset):
    content = json.dumps(rows, indent=1) if as_list else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert [row for _, row in rows_of(write(tmp_path / "a.json", " " * offset + content), "utf-8")] == rows


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 12))
def test_micro_batches_hold_each_chat_once_and_are_about_even(lengths, count):
    groups = balanced_groups(lengths, [1] * min(count, len(lengths)))
    totals = torch.tensor([sum(lengths[chat] for chat in group) for group in groups])
    assert sorted(chat for group in groups for chat in group) == list(range(len(lengths)))
    assert len(groups) == min(count, len(lengths)) and totals.max() - totals.min() <= max(lengths)
