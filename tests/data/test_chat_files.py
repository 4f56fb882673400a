"""Which files and rows of `data.path` are trained on: splits, repeats and weights."""

import bz2
import gzip
import json
import lzma
from collections import Counter

import pyarrow as pa
import pytest

from stagewise.data.files.paths import files_under
from stagewise.data.files.splits import find_splits
from stagewise.data.lab_chats import lab_chats
from stagewise.data.text import text

from support import letters
from support.chats import write_jsonl
from support.data_files import everything, refusal, write
from support.letters import dataset_of, row

CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: a*}, {split: test, path: [b.jsonl]}]
---
"""


@pytest.fixture(scope="module")
def model():
    return letters.processor()


def questions(dataset):
    return [dataset.prompt(index).given for index in range(len(dataset))]


def folder_of(folder, *names):
    for name in names:
        write(folder / name, CARD if name == "README.md" else json.dumps(row(name, "A")))
    return folder


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl validation.jsonl extra.jsonl",
        "my_train_1.jsonl my-dev.jsonl eval2.jsonl latest.jsonl",
        "train/test_cases.jsonl a/val/b.jsonl testing_1/c.jsonl",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/test-00000-of-00001.jsonl train/x.jsonl",
        "contest.jsonl a/restraint.jsonl",
    ],
)
def test_splits_are_those_of_datasets(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    folder = str(folder_of(tmp_path, *names.split()))
    expected = DataFilesDict.from_patterns(get_data_patterns(folder), folder)
    found = find_splits(tmp_path, files_under(tmp_path))
    for split in ("train", "validation", "test"):
        assert sorted(map(str, getattr(found, split))) == sorted(expected.get(split, []))


def test_a_folder_trains_and_validates_on_its_own_splits_and_names_the_rest(tmp_path, model):
    folder = folder_of(tmp_path, "train.jsonl", "dev.jsonl", "test.jsonl", "extra.jsonl", "train.csv")
    train = dataset_of(folder, model, val_fraction=0.1)
    assert questions(train) == ["train.jsonl"]
    assert questions(dataset_of(folder, model, split="val", fitted=train.fitted)) == ["dev.jsonl"]
    assert "dev.jsonl" in train.notes[1] and "test.jsonl" in train.notes[2]
    assert "extra.jsonl" in train.warnings[0] and "train.csv" in train.warnings[0]
    assert questions(dataset_of(folder / "test.jsonl", model)) == ["test.jsonl"]


def test_other_layouts_of_a_folder(tmp_path, model):
    assert questions(dataset_of(folder_of(tmp_path / "1", "chats.jsonl", "Test.jsonl"), model)) == ["chats.jsonl"]
    assert questions(dataset_of(folder_of(tmp_path / "2", "README.md", "a.jsonl", "b.jsonl"), model)) == ["a.jsonl"]
    tests = folder_of(tmp_path / "3", "test.jsonl")
    assert "only files that are named for validation or testing" in refusal(dataset_of, tests, model)
    assert questions(dataset_of(tests, model, split="val", val_path=str(tests))) == ["test.jsonl"]
    shards = folder_of(tmp_path / "4", *(f"data/train_{name}-00000-of-00001.jsonl" for name in ("gen", "sft")))
    assert "train_gen, train_sft" in refusal(dataset_of, shards, model)


@pytest.mark.parametrize("other", ["dev/more.jsonl", "data/test-00000-of-00001.jsonl"])
def test_a_split_that_is_named_in_another_way_is_not_trained_on(tmp_path, model, other):
    folder = folder_of(tmp_path, "train.jsonl", "test.jsonl", other)
    assert questions(dataset_of(folder, model)) == ["train.jsonl"]


def test_files_that_the_card_does_not_name_are_not_trained_on(tmp_path, model):
    write(folder_of(tmp_path, "a.jsonl", "b.jsonl", "other/train.jsonl") / "README.md", CARD.replace("train", "sft"))
    dataset = dataset_of(tmp_path, model)
    assert questions(dataset) == ["a.jsonl"] and "train.jsonl" in dataset.warnings[0]


def test_compressed_files_and_arrow_are_read(tmp_path, model):
    def zstd(content):
        return pa.compress(content, "zstd", asbytes=True)

    for suffix, compress in {"bz2": bz2.compress, "gz": gzip.compress, "xz": lzma.compress, "zst": zstd}.items():
        write(tmp_path / f"a.jsonl.{suffix}", compress(json.dumps(row(suffix, "A")).encode()))
    table = pa.Table.from_pylist([row("arrow", "A")])
    with pa.ipc.new_stream(str(tmp_path / "b.arrow"), table.schema) as stream:
        stream.write_table(table)
    write(tmp_path / "dataset_info.json", "{}")
    assert questions(dataset_of(tmp_path, model)) == ["bz2", "gz", "xz", "zst", "arrow"]
    cut = write(tmp_path / "c.jsonl.gz", gzip.compress(json.dumps(row("Q" * 99, "A")).encode())[:-12])
    assert "whole gzip file" in refusal(dataset_of, cut, model)


@pytest.mark.parametrize("seed", range(3))
def test_repeats_stay_on_one_side(tmp_path, model, seed):
    forms = [
        lambda n: row(f"q{n}", "A") | {"id": n},
        lambda n: row(f"Q{n} ", "a"),
        lambda n: row(f"q{n}", "A", "R", "B"),
    ]
    file = write_jsonl(tmp_path / "a.jsonl", [form(number) for form in forms for number in range(20)])
    train = dataset_of(file, model, val_fraction=0.25, seed=seed)
    val = dataset_of(file, model, split="val", val_fraction=0.25, seed=seed, fitted=train.fitted)
    assert (len(train), len(val)) == (45, 15) and not set(train.rows % 20) & set(val.rows % 20)
    assert (
        dataset_of(write_jsonl(tmp_path / "b.jsonl", [row("q1", "A"), row("new", "A")]), model).count_repeats_of(train)
        == 1
    )


def test_chats_that_go_on_from_one_greeting_are_never_all_held_out(tmp_path, model):
    rows = [row("Hi", "A"), *(row("Hi", "A", f"q{n}", "A") for n in range(35)), *(row(f"r{n}", "A") for n in range(4))]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    assert {len(dataset_of(file, model, val_fraction=0.2, seed=seed)) for seed in range(20)} == {39}


@pytest.mark.parametrize("objective", ["supervised", "grpo"])
def test_the_made_up_data_validates_on_nothing_that_it_trains_on(model, objective):
    train, val = (lab_chats(split, processor=model, rows_for=objective) for split in ("train", "val"))
    assert val.count_repeats_of(train) == 0 < val.count_repeats_of(val)


def test_a_run_that_was_split_by_rows_keeps_its_rows(tmp_path, model):
    file = write_jsonl(tmp_path / "a.jsonl", [row(f"q{number % 2}", "A") for number in range(20)])
    fitted = dataset_of(file, model, val_fraction=0.1).fitted
    del fitted["split"]["groups"]
    sizes = [len(dataset_of(file, model, split=split, val_fraction=0.1, fitted=fitted)) for split in ("train", "val")]
    assert sizes == [18, 2]


def test_files_are_mixed_by_weight(tmp_path, model):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [row(f"{name}{n}", "A") for n in range(size)])
        for name, size in (("a", 12), ("b", 8))
    ]
    assert len(dataset_of(files, model)) == 20
    asked = questions(dataset_of(files, model, weights=[3, 1]))
    assert Counter(asked) == {f"a{n}": 2 for n in range(12)} | {f"b{n}": 1 for n in range(8)}
    assert all(Counter(own[0] for own in asked[start : start + 4]) == {"a": 3, "b": 1} for start in range(0, 32, 4))
    train = dataset_of(files, model, weights=[1, 5], val_fraction=0.2)
    val = dataset_of(files, model, split="val", val_fraction=0.2, weights=[1, 5], fitted=train.fitted)
    assert len(val) == 4 and sorted({*train.rows} | {*val.rows}) == list(range(20)) and not {*train.rows} & {*val.rows}
    assert "has 2 paths" in refusal(dataset_of, files, model, weights=[1])
    assert "above 0" in refusal(dataset_of, files, model, weights=[1, 0])


def test_each_document_ends_and_the_window_suits_the_model(tmp_path):
    model = letters.processor(adds_bos=True)
    for name, content in {"a.txt": "one", "b.txt": "<s>two</s>", "c.txt": "", "d.txt": "six"}.items():
        write(tmp_path / "short" / name, content)
    dataset = text(tmp_path / "short", length=14, val_fraction=0, processor=model)
    assert letters.spelled(everything(dataset)[1][0], model.words) == "one</s><s>two</s><s>six</s>"
    assert "4 documents" in dataset.notes[0] and "15 tokens, in 1 window of 14" in dataset.notes[0]
    for size, limit, length in ((9000, 4096, 512), (9000, 256, 256), (1000, 4096, 100), (41, 4096, 21)):
        model.max_length = limit
        assert text(write(tmp_path / "a.txt", "x" * size), processor=model).facts["length"] == length


def test_a_long_document_has_the_tokens_of_its_whole_text(tmp_path, monkeypatch):
    from tokenizers import normalizers

    monkeypatch.setattr("stagewise.data.text._PIECE_CHARACTERS", 16)
    words = letters.tokenizer(merges=[("\n", "\n"), (" ", "b")])
    words.backend_tokenizer.normalizer = normalizers.Prepend(" ")  # as Llama 2's
    content = "a b c\n\n" * 20 + "abc\n" * 20
    dataset = text(write(tmp_path / "a.txt", content), length=1, val_fraction=0, processor=letters.processor_of(words))
    assert everything(dataset)[0]["input_ids"].flatten().tolist() == words.encode(content)


def test_a_folder_of_text_has_splits_only_where_its_names_leave_no_doubt(tmp_path):
    def trained_on(*names):
        folder = tmp_path / names[0]
        for name in names:
            write(folder / f"{name}.txt", name)
        return bytes(everything(text(folder, length=1, val_fraction=0))[0].flatten().tolist()).decode().split()

    assert trained_on("train", "test") == ["train"]
    assert trained_on("intro", "training") == ["intro", "training"]
    assert trained_on("corpus", "testing", "test", "valid") == ["corpus", "testing"]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (b"it\x92s\n" + (b"x" * 1023 + b"\n") * 1100 + "caf\u00e9".encode(), 1),
        ("Hi\n\u041f\u0440\u0438\u0432\u0435\u0442, \u043c\u0438\u0440\n".encode("cp1251"), 2),
    ],
    ids=["utf-8 after the first MiB", "cyrillic"],
)
def test_what_only_passes_for_windows_1252_is_refused(tmp_path, content, line):
    assert f"line {line}: this is not utf-8" in refusal(text, write(tmp_path / "a.txt", content), length=1)
