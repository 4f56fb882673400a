"""Tables as people save them read like clean ones; ambiguous and broken ones are refused by line and column."""

import csv
import datetime
import io
import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.data.csv_file import csv_file
from stagewise.data.tabular.numbers import Numbers
from stagewise.data.tabular.parsing import Parser
from stagewise.data.tabular.table import read_table
from stagewise.errors import StagewiseError

from support.data_files import StandInProcessor, everything, opened, refusal, write

CLEAN = "leaf size,colour,species\n1.5,grün,oak\n-2.25,red,elm\n1200.5,red,oak\n4,grün,fir\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("-", "\u2212"),
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "title": "Trees, by species, 2024\n\n" + SEMICOLONS,
    "padded title": "Trees,,\nspecies,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("elm\n", "elm\n\n , ,\n") + "\n\n",
    "spaces and case": CLEAN.replace("leaf size", " Leaf  SIZE").replace("species", "Species").replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
}


def table(tmp_path, content, name="t.csv", **options):
    return csv_file(write(tmp_path / name, content), **{"target": "species", "val_fraction": 0, **options})


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_reads_alike(tmp_path, content):
    dataset = table(tmp_path, content)
    x, y = everything(dataset)
    sizes = np.array([1.5, -2.25, 1200.5, 4])
    assert x[:, 0].tolist() == pytest.approx((sizes - sizes.mean()) / sizes.std())
    assert x[:, 1:].tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]]
    assert dataset.fitted["columns"][1]["categories"] == ["grün", "red"]
    assert [dataset.fitted["classes"][index] for index in y] == ["oak", "elm", "oak", "fir"]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", {}, "is empty"),
        ("a,species\n", {}, "no rows below its header"),
        (b"PK\x03\x04\0\0\0", {}, "Save a workbook as CSV"),
        ("1.5,2.5,oak\n2.5,3.5,elm\n", {}, "line 1 holds numbers"),
        (CLEAN, {"target": None}, "has leaf size, colour, species"),
        (CLEAN, {"target": "specis"}, "Did you mean 'species'?"),
        (CLEAN, {"ignore": ["color"]}, "Did you mean 'colour'?"),
        (CLEAN, {"ignore": "species"}, "in both data.target and data.ignore"),
        (CLEAN, {"task": "klass"}, "data.task=klass is not allowed"),
        (CLEAN, {"encoding": "klingon"}, "data.encoding=klingon is unknown"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "line 2: this is not utf-8"),
        (CLEAN + "\n3,red\n", {}, "line 7 has 2 cells, but the header on line 1 has 3"),
        (CLEAN + "3,5,red,oak\n", {}, "line 6 has 4 cells"),
        (CLEAN + '3,"red,oak\n4,red,oak\n', {}, "line 6: unexpected end of data"),
        (CLEAN + CLEAN, {}, "line 6 repeats the header"),
        (CLEAN + "abc,red,oak\n", {}, "line 6, column 'leaf size': 'abc' is not a plain number"),
        (CLEAN + "1e99,red,oak\n", {}, "'1e99' is too large"),
        (CLEAN + "NA,red,oak\n", {}, "'NA' is a missing number. Fill it in, or use the column's mean"),
        (CLEAN + "3,red,\n", {}, "line 6, column 'species': the empty cell leaves the row without a target"),
        (CLEAN + "3,red,N/A\n", {}, "looks like a missing target"),
        (CLEAN + "3,red,Oak\n", {}, "only in letter case"),
        (CLEAN + "3,red.,oak\n", {}, "data.categorical=[colour]"),
        (SEMICOLONS + "3.5;red;oak\n", {}, "'3.5' is not a plain number with a decimal comma"),
        ("a,species\n$5,oak\n$7,elm\n", {}, "'$5' is not a plain number"),
        ("a;species\n1,234;oak\n2,500;elm\n", {}, "data.decimal=point or data.decimal=comma"),
        ("a;species\n1.234;oak\n2.500;elm\n", {}, "data.decimal=point or data.decimal=comma"),
        ("a,A ,species\n1,2,oak\n3,4,elm\n", {}, "two columns are called 'A'"),
        (",a,species\n0,2,oak\n1,4,elm\n", {}, "data.ignore=[column_1]"),
        ("a,species\n1,3\n2,5\n3,8\n", {}, "could be classes or amounts"),
        ("a,species\n1,oak\n2,oak\n", {}, "holds only 'oak'"),
    ],
)
def test_refusals(tmp_path, content, options, words):
    assert words in refusal(table, tmp_path, content, **options)


@pytest.mark.parametrize(("decimal", "mean"), [("point", 1867), ("comma", 1.867)])
def test_the_user_settles_an_ambiguous_number(tmp_path, decimal, mean):
    dataset = table(tmp_path, "a;species\n1,234;oak\n2,500;elm\n", decimal=decimal)
    assert dataset.fitted["columns"][0]["mean"] == pytest.approx(mean)


def test_a_fault_far_into_the_file_has_its_own_line(tmp_path):
    content = "a,species\n" + "1.5,oak\n2,elm\n" * 35_000 + "oops,oak\n"
    assert "line 70002, column 'a': 'oops'" in refusal(table, tmp_path, content)


def test_a_wide_table_holds_few_files_open(tmp_path):
    header = ",".join(f"pixel{number}" for number in range(1200))
    before = psutil.Process().num_fds()
    dataset = table(tmp_path, f"{header},species\n{'0,' * 1200}oak\n{'9,' * 1200}elm\n")
    assert psutil.Process().num_fds() < before + 10
    assert everything(dataset)[0].tolist() == [[-1] * 1200, [1] * 1200]


def test_missing_numbers_become_the_mean_when_asked(tmp_path):
    x, _ = everything(table(tmp_path, "a,species\n1,oak\n,elm\n3,oak\n", missing="mean"))
    assert x.flatten().tolist() == [-1, 0, 1]


def test_codes_are_not_taken_for_numbers(tmp_path):
    content = "zip,species\n10115,oak\n01067,elm\n"
    assert "line 3, column 'zip': '01067' starts with a zero" in refusal(table, tmp_path, content)
    assert table(tmp_path, content, categorical="zip").fitted["columns"][0]["categories"] == ["01067", "10115"]
    assert table(tmp_path, content, numeric="zip").fitted["columns"][0]["mean"] == 5591


def test_text_columns_are_bags_of_words(tmp_path):
    dataset = table(tmp_path, "note,species\nA tall old tree,oak\ntree OLD tall a,oak\nby the mill pond,elm\n")
    x, _ = everything(dataset)
    assert dataset.fitted["columns"] == [{"name": "note", "kind": "text"}]
    assert (x @ x.T)[0].tolist() == pytest.approx([1, 1, 0])


def test_whole_number_classes_keep_their_order(tmp_path):
    dataset = table(tmp_path, "a,species\n" + "".join(f"{n},{n % 12}{'.0' * (n % 5 == 0)}\n" for n in range(24)))
    assert dataset.fitted["classes"] == [str(n) for n in range(12)]
    assert everything(dataset)[1].tolist() == [n % 12 for n in range(24)]


def test_a_number_target_is_scaled_and_unscaled(tmp_path):
    dataset = table(tmp_path, "a,price\n1,100.5\n2,300.5\n", target="price")
    _, y = everything(dataset)
    assert y.tolist() == [[-1], [1]]
    assert dataset.decode(y) == {
        "index": [0, 1],
        "a": ["1", "2"],
        "true_price": ["100.5", "300.5"],
        "price": [100.5, 300.5],
    }


def test_a_new_file_is_read_with_what_was_fitted(tmp_path):
    trained = table(tmp_path, CLEAN)
    fitted = json.loads(json.dumps(trained.fitted))
    later = {"name": "new.csv", "split": "predict", "fitted": fitted, "target": None}
    (x,) = everything(table(tmp_path, "ID;COLOUR;Leaf size\n7;red;-2,25\n", **later))
    assert torch.equal(x[0], everything(trained)[0][1])
    assert "no column 'colour', which the model was trained with" in refusal(table, tmp_path, "leaf size\n1\n", **later)
    unseen = "colour,leaf size\nblue,1\n"
    assert "line 2, column 'colour': 'blue' is not among" in refusal(table, tmp_path, unseen, **later)
    assert everything(table(tmp_path, unseen, unseen="zeros", **later))[0][0, 1:].tolist() == [0, 0]


def numbered(count):
    return "a,species\n" + "".join(f"{n},{'oak' if n % 2 else 'elm'}\n" for n in range(count))


def test_the_split_follows_the_seed_and_scaling_sees_only_training_rows(tmp_path):
    file = write(tmp_path / "t.csv", numbered(100))
    train, other = (opened("csv", file, "data.target=species", f"seed={seed}") for seed in (1, 2))
    val = opened("csv", file, "seed=9", split="val", fitted=train.fitted)
    assert len(val) == 10
    assert sorted([*train.rows, *val.rows]) == list(range(100))
    assert train.rows.tolist() != other.rows.tolist()
    assert train.fitted["columns"][0]["mean"] == pytest.approx(train.rows.mean())


def test_evaluation_never_takes_training_rows_for_held_out_ones(tmp_path):
    later = {"split": "val", "fitted": table(tmp_path, numbered(100), val_fraction=0.1).fitted}
    assert len(table(tmp_path, numbered(100), "copy.csv", **later)) == 10
    assert len(table(tmp_path, numbered(30), "test.csv", **later)) == 30
    assert "has changed since training" in refusal(table, tmp_path, numbered(101), **later)
    assert len(table(tmp_path, numbered(101), val_path=tmp_path / "test.csv", **later)) == 30


def test_a_pretrained_model_gets_the_text_column(tmp_path):
    content = "id,review,species\n1,so good,5\n2,a bad one,1\n"
    processor = StandInProcessor("text_classification")
    assert "Choose one with data.text" in refusal(table, tmp_path, content, processor=processor)
    dataset = table(tmp_path, content, text="review", processor=processor)
    x, y = everything(dataset)
    assert x["input_ids"].tolist() == [[2, 4, 0], [1, 3, 3]]
    assert x["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert (y.tolist(), dataset.facts["outputs"], dataset.fitted["classes"]) == ([1, 0], 2, ["1", "5"])
    assert dataset.decode({"logits": torch.tensor([[0.0, 9.0]])})["species"] == ["5"]
    assert "Use data=text" in refusal(table, tmp_path, content, processor=StandInProcessor("causal_lm"))


# In cp1252, "é€€" has the bytes of a UTF-8 letter, and no reader could tell. These letters never do.
CELLS = st.text('ab ü€ö,;\t|"\n1.', max_size=8).map(lambda cell: f"x{cell}".strip())


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_written_cells_come_back(tmp_path_factory, rows, delimiter, encoding):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("a", "b"), *rows])
    file = write(tmp_path_factory.mktemp("t") / "t.csv", content.getvalue().encode(encoding))
    columns = read_table(file, None, None, ["b"]).columns
    assert list(zip(columns["a"].to_pylist(), columns["b"].to_pylist(), strict=True)) == rows


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5), st.sampled_from([",.2f", ".4f", "+e"]), st.booleans())
def test_written_numbers_come_back(tmp_path_factory, values, style, has_decimal_comma):
    cells = [format(value, style) for value in values]
    saved = [cell.translate(str.maketrans(",.", ".,")) for cell in cells] if has_decimal_comma else cells
    file = write(tmp_path_factory.mktemp("t") / "t.csv", "a;b\n" + "".join(f"{cell};x\n" for cell in saved))
    read = Numbers(read_table(file, None, None, ["b"]), "auto").read("a", "", None)
    assert read.tolist() == [float(cell.replace(",", "")) for cell in cells]


@given(st.lists(st.sampled_from([b"species", b"a", b"1", b".", b",", b";", b'"', b"\n", b"\n", b" ", b"\xff", b"e"])))
def test_any_file_is_read_or_refused(tmp_path_factory, parts):
    for head in (b"", b"a,species\n1,x\n2,y\n"):
        try:
            dataset = table(tmp_path_factory.mktemp("t"), head + b"".join(parts))
        except StagewiseError as error:
            assert "t.csv" in str(error)
        else:
            assert everything(dataset)[0].isfinite().all()


def dated(*days):
    return "day,species\n" + "".join(f'"{day}",{("oak", "elm")[number % 2]}\n' for number, day in enumerate(days))


@given(st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), min_size=2, max_size=6))
@settings(max_examples=10)
def test_a_date_reads_alike_in_every_spelling(tmp_path, days):
    days = [*days, datetime.date(2024, 1, 31)]  # it shows which is the day
    ordinals = torch.tensor([day.toordinal() for day in days], dtype=torch.float64)
    expected = ((ordinals - ordinals.mean()) / ordinals.std(correction=0)).nan_to_num().float()
    for number, style in enumerate(("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%b %d, %Y", "%d %B %Y", "%Y/%m/%d 00:00")):
        x, _ = everything(
            table(tmp_path, dated(*(day.strftime(style) for day in days)), f"{number}-{hash(tuple(days))}.csv")
        )
        torch.testing.assert_close(x[:, 0], expected, atol=1e-5, rtol=0)


def test_an_ambiguous_date_is_for_the_user_to_settle(tmp_path):
    content = dated("01/02/2024", "02/01/2024")
    with pytest.raises(StagewiseError, match=r"line 2.*data.dates=day_first"):
        table(tmp_path, content)
    for order, expected in (("day_first", [1, -1]), ("month_first", [-1, 1])):
        assert everything(table(tmp_path, content, dates=order))[0][:, 0].tolist() == expected


CELLS = st.sampled_from(
    ["1", " 2 ", "", "é", '"a,b"', '"a""b"', '"two\nlines"', ' "x"', 'a"b', '"a"b', '"open', "\t", '" "']
)


@given(st.lists(st.lists(CELLS, min_size=1, max_size=3).map(",".join), max_size=6), st.integers(1, 20))
def test_pyarrows_reader_agrees_with_pythons(monkeypatch, lines, block):
    monkeypatch.setattr("stagewise.data.tabular.parsing._BLOCK_CHARACTERS", block)
    lines = ["a,b\n", *"".join(f"{line}\n" for line in lines).splitlines(keepends=True)]

    def read(in_the_preview):
        pieces = Parser(Path("a.csv"), ",", (1, ["a", "b"])).tables(
            lines[:in_the_preview], io.StringIO("".join(lines[in_the_preview:]))
        )
        try:
            return [row for piece in pieces for row in piece.to_pylist()]
        except StagewiseError as error:
            return str(error)

    assert read(1) == read(len(lines))


def test_the_cache_follows_the_content_and_the_settings(tmp_path):
    def first_input(content, *overrides):
        file = write(tmp_path / "a.csv", "x,z,y\n" + content * 150)
        return everything(opened("csv", file, "data.target=y", "data.val_fraction=0", *overrides))[0][0].tolist()

    assert first_input("1,5,a\n3,5,b\n") == first_input("1,5,a\n3,5,b\n") == [-1, 0]
    assert first_input("3,5,a\n1,5,b\n") == [1, 0]
    assert first_input("3,5,a\n1,5,b\n", "data.ignore=[z]") == [1]
