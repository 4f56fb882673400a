"""The rows of preference pairs and of prompts for rewards."""

from types import SimpleNamespace

import pytest

from stagewise.data.chat import chat
from stagewise.data.prompts import Prompts

from support import letters
from support.chats import write_jsonl
from support.data_files import everything, refusal
from support.letters import dataset_of, row, sequences, trained, turns

Q, A = turns("Q", "A")
B = A | {"content": "B"}
PAIR = [f"<|user|>Q<|end|>\n<|assistant|>[[{answer}<|end|>\n]]" for answer in "AB"]


@pytest.fixture(scope="module")
def model():
    return letters.processor(letters.template(end="<|end|>{{ '\\n' }}"), merges=[(" ", "b")], adds_bos=True)


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": "It is", "chosen": " blue.", "rejected": " red."},
        {"prompt": "It is ", "chosen": "blue.", "rejected": "red.</s>"},
        {"chosen": "It is blue.", "rejected": "It is red."},
        {"chosen": "It is", "rejected": "It is red."},
        {"prompt": turns("Q", "C", "R"), "chosen": [A], "rejected": [B]},
        {"chosen": turns("Q", "C", "R", "A"), "rejected": turns("Q", "C", "R", "B")},
        {"prompt": [Q], "chosen": [A, {"role": "tool", "content": "T"}, A], "rejected": [B]},
    ],
)
def test_pairs_have_the_tokens_that_trl_gives(model, given):
    import datasets
    from trl import DPOTrainer

    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer, rows = SimpleNamespace(_tokenizer=model.words), datasets.Dataset.from_list([given])
    (expected,) = DPOTrainer._prepare_dataset(trainer, rows, model.words, settings, "train")
    for stored, key in zip(
        sequences(dataset_of([given], model, rows_for="dpo")), ("chosen_ids", "rejected_ids"), strict=True
    ):
        assert ((~stored[stored < 0]).tolist(), stored[stored >= 0].tolist()) == (expected["prompt_ids"], expected[key])


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A], "score_chosen": 8, "prompt_id": "1"},
        {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": [Q], "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        {"input": {"messages": [Q], "tools": []}, "preferred_output": [A], "non_preferred_output": [B]},
    ],
)
def test_other_forms_of_a_pair(model, given):
    assert trained([given], model, rows_for="dpo") == PAIR


def test_a_pair_is_kept_or_left_out_whole(model):
    rows = [{"prompt": prompt, "chosen": "AAAA", "rejected": "B"} for prompt in ("Q", "Q" * 9)]
    dataset = dataset_of(rows, model, rows_for="dpo", length=5)
    assert len(dataset) == 1 and letters.marked(dataset, model.words) == ["<s>Q[[AAA]]", "<s>Q[[B</s>]]"]
    assert "2 pairs" in dataset.notes[0] and "1 cut short" in dataset.notes[0] and "1 left out" in dataset.notes[0]
    assert "the same prompt" in refusal(
        trained, [{"chosen": [Q, A], "rejected": turns("R", "B")}], model, rows_for="dpo"
    )


def test_prompts_keep_their_columns_for_rewards(tmp_path, model):
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": [Q], "answer": 4, "context": "C"}, {"prompt": "Q", "tests": [1]}]
    )
    dataset = dataset_of(file, model, rows_for="grpo")
    input, (first, second) = everything(dataset)
    assert (first.given, first.columns) == ([Q], {"answer": 4, "context": "C", "tests": None})
    assert (second.given, second.columns["tests"], second.place) == ("Q", [1], f"{file}, line 2")
    assert [letters.spelled(own.tokens, model.words) for own in (first, second)] == [
        "<|user|>Q<|end|>\n<|assistant|>",
        "<s>Q",
    ]
    assert input["input_ids"][0].tolist() == first.tokens and input["attention_mask"][1].sum() == 2
    generated = Prompts(None, str(file), fitted=dataset.fitted, processor=model).all()
    assert [own.tokens for own in generated] == [first.tokens, second.tokens]


ROWS = {
    "supervised": row("Q", "A"),
    "dpo": {"prompt": "Q", "chosen": "A", "rejected": "B"},
    "grpo": {"prompt": "Q", "solution": "4"},
}


@pytest.mark.parametrize(("kind", "objective"), [(kind, other) for kind in ROWS for other in ROWS if kind != other])
def test_a_file_of_another_kind_is_refused_with_its_objective(model, kind, objective):
    assert f"se objective={kind}" in refusal(trained, [ROWS[kind]], model, rows_for=objective)


@pytest.mark.parametrize("objective", ROWS)
def test_a_plan_needs_no_file(model, objective):
    planner = SimpleNamespace(**vars(model) | {"only_plans": True})
    lengths = everything(chat(None, length=64, processor=planner, rows_for=objective))[0]["attention_mask"].sum(1)
    assert len(lengths) == (2000 if objective == "dpo" else 1000) and 25 <= lengths.min() <= lengths.max() < 64


def test_a_chat_gives_the_prompt_of_its_last_answer(model):
    dataset = dataset_of([row("Q", "A", "R", "<think>T</think>B"), {"text": "plain"}], model)
    prompt = dataset.prompt(0)
    assert (prompt.given, prompt.reference, dataset.prompt(1)) == (turns("Q", "A", "R"), "B", None)
    assert prompt.tokens == model.words.apply_chat_template(prompt.given, add_generation_prompt=True, return_dict=False)
