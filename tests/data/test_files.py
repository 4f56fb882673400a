"""Text, arrays and image folders."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stagewise.data.image_folder import image_folder
from stagewise.data.npz import npz
from stagewise.data.text import text
from stagewise.errors import StagewiseError

from support.data_files import StandInProcessor, everything, opened, refusal, write

PROSE = "The café — “open” today.\nA second line for 5 €.\n"


def whole_text(path, **options):
    x, y = everything(text(path, length=1, val_fraction=0, **options))
    return bytes([int(x[0]), *y.flatten().tolist()]).decode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding):
    assert whole_text(write(tmp_path / "a.txt", PROSE.replace("\n", "\r\n").encode(encoding))) == PROSE


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, content):
    assert whole_text(write(tmp_path_factory.mktemp("t") / "a.txt", f"a{content}\n")) == f"a{content}\n"


def test_a_character_at_the_end_of_the_encoding_sample_is_not_cut(tmp_path):
    dataset = text(write(tmp_path / "a.txt", "a" + "é" * 600_000), val_fraction=0)
    assert bytes(dataset[0][0][:5].tolist()).decode() == "aéé"


@pytest.mark.parametrize(
    ("content", "encoding"), [("un café", "cp1252"), ("a" * (1 << 20) + "é", "utf-8")], ids=str.__len__
)
def test_a_file_whose_only_accent_is_its_last_letter(tmp_path, content, encoding):
    dataset = text(write(tmp_path / "a.txt", content.encode(encoding)), length=1, val_fraction=0)
    assert bytes(int(dataset[row][0]) for row in (-2, -1)).decode() == "é"


@pytest.mark.parametrize("clean_lines", [1, 500])
def test_a_stray_byte_garbles_no_utf8_file(tmp_path, clean_lines):
    content = "Un café.\n".encode() * clean_lines + "Une crème brûlée.\n".encode("cp1252")
    with pytest.raises(StagewiseError, match=f"line {clean_lines + 1}: this is not utf-8"):
        whole_text(write(tmp_path / "a.txt", content))


def test_cp1252_in_which_a_few_bytes_look_like_utf8(tmp_path):
    content = "Für größere Häuser wäre die Tür zu schön.\n" * 5 + "„Zu groß“\n"
    assert whole_text(write(tmp_path / "a.txt", content.encode("cp1252"))) == content


def test_a_folder_of_text(tmp_path):
    for name, content in {"b/c.TXT": "two\n", "a.txt": "one", ".DS_Store": b"\0\1", "z.png": b"\x89PNG\0"}.items():
        write(tmp_path / name, content)
    assert "z.png is not text" in refusal(whole_text, tmp_path)
    assert whole_text(tmp_path, pattern="*.txt") == "one\ntwo\n"
    assert "holds no file that matches" in refusal(whole_text, tmp_path, pattern="*.md")


def test_text_windows_are_split_and_shifted(tmp_path):
    file = write(tmp_path / "a.txt", PROSE * 20)
    train, val = (opened("text", file, "data.length=8", split=split) for split in ("train", "val"))
    assert sorted([*train.rows, *val.rows]) == list(range((len(PROSE.encode()) * 20 - 1) // 8))
    x, y = everything(val)
    assert torch.equal(x[:, 1:], y[:, :-1])
    assert "lower data.length" in refusal(text, file, length=5000)
    assert "no such file or folder" in refusal(text, tmp_path / "absent")


def test_text_with_a_tokenizer(tmp_path):
    file, processor = write(tmp_path / "a.txt", "a bb ccc dddd eeeee"), StandInProcessor("causal_lm")
    x, y = everything(text(file, length=2, val_fraction=0, processor=processor))
    assert (x["input_ids"].tolist(), y.tolist()) == ([[1, 2], [3, 4]], [[2, 3], [4, 5]])
    assert "Use 8 or less" in refusal(text, file, length=9, processor=processor)
    assert "Use data=image_folder" in refusal(text, file, processor=StandInProcessor("image_classification"))


def arrays(tmp_path, options=None, save=np.savez, **content):
    save(tmp_path / "a.npz", **content)
    return npz(tmp_path / "a.npz", **{"val_fraction": 0, **(options or {})})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("labels", [[10, -1, 10], ["dog", "cat", "dog"], [[True], [False], [True]]])
def test_npz_classes(tmp_path, save, labels):
    values = np.asfortranarray(np.arange(6, dtype=">f8").reshape(3, 2))
    dataset = arrays(tmp_path, save=save, X=values, y=np.array(labels))
    x, y = everything(dataset)
    assert (x.tolist(), x.dtype, y.tolist()) == (values.tolist(), torch.float32, [1, 0, 1])
    assert dataset.decode(torch.eye(2))["class"] == [str(label) for label in np.ravel(labels)[[1, 0]]]


def test_npz_images_with_their_own_test_set(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(6, 5, 7, 3), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x_train=images[:4], y_train=[0, 1, 0, 1], x_test=images[4:], y_test=[1, 1])
    train = opened("npz", tmp_path / "a.npz")
    x, y = everything(opened("npz", tmp_path / "a.npz", split="val", fitted=train.fitted))
    assert (len(train), y.tolist()) == (4, [1, 1])
    assert torch.equal(x, torch.from_numpy(images[4:]).permute(0, 3, 1, 2) / 255)


def test_npz_tokens(tmp_path):
    dataset = arrays(tmp_path, x=[[1, 7], [2, 3]], y=[[7, -100], [3, 4]])
    assert (everything(dataset)[0].dtype, dataset.facts["vocabulary"]) == (torch.long, 8)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"a": [1], "b": [2]}, "Its arrays are: a, b. Name one with data.input"),
        ({"x": [1, 2], "y": [1]}, "'x' has 2 samples, but 'y' has 1"),
        ({"x": [[1, 2], [3, np.nan]], "y": [0, 1]}, "'x', sample 1, holds nan"),
        ({"x": np.array([None, 1]), "y": [0, 1]}, "never unpickled"),
        ({"x": [], "y": []}, "holds no samples"),
        ({"x": np.ones(50), "y": np.arange(50)}, "data.task=number"),
        ({"x": np.ones((2, 2)), "y": [[0, 1], [-1, 0]]}, "sample 1: the target holds -1"),
    ],
)
def test_npz_refusals(tmp_path, content, words):
    assert words in refusal(arrays, tmp_path, **content)


def test_a_damaged_npz(tmp_path):
    arrays(tmp_path, x=np.ones(2000), y=np.ones(2000))
    whole = (tmp_path / "a.npz").read_bytes()
    for damaged in (whole[:100], whole[:9000] + b"\x01" + whole[9001:]):
        assert "cannot be read" in refusal(npz, write(tmp_path / "b.npz", damaged))


def picture(file, mode="RGB", colour="red", size=(6, 9), **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(file, **options)
    return file


def test_an_untidy_image_folder(tmp_path):
    picture(tmp_path / "bus/a.PNG")
    picture(tmp_path / "bus/deep/b.BMP", "L", 51, (40, 3))
    picture(tmp_path / "train/c.png", "RGBA", (0, 0, 0, 0))
    picture(tmp_path / "train/d.png", "I;16", 13107)
    picture(tmp_path / "train/e.JPG", "CMYK", (0, 0, 0, 255))
    for name in (".DS_Store", "bus/._a.PNG", "bus/Thumbs.db", "__MACOSX/bus/x", "README.txt"):
        write(tmp_path / name, b"\0")
    dataset = opened("image_folder", tmp_path, "data.size=4", "data.val_fraction=0")
    x, y = everything(dataset)
    assert (x.shape, y.tolist(), dataset.fitted["classes"]) == ((5, 3, 4, 4), [0, 0, 1, 1, 1], ["bus", "train"])
    expected = torch.tensor([[1, 0, 0], [0.2] * 3, [1] * 3, [0.2] * 3, [0] * 3])
    torch.testing.assert_close(x.mean((2, 3)), expected, atol=0.01, rtol=0)


def test_image_splits_and_predictions(tmp_path):
    for name in ("Train/cat/a.png", "Train/dog/b.png", "val/dog/c.png", "new/y.png", "new/z.png"):
        picture(tmp_path / name)
    train = image_folder(tmp_path, size=4, channels=1)
    x, y = everything(image_folder(tmp_path, "val", fitted=train.fitted))
    assert (len(train), x.shape, y.tolist()) == (2, (1, 1, 4, 4), [1])
    new = image_folder(tmp_path / "new", "predict", fitted=train.fitted)
    rows = [new.decode(scores) for scores in torch.eye(2).split(1)]
    assert [(row["file"], row["class"]) for row in rows] == [(["y.png"], ["cat"]), (["z.png"], ["dog"])]
    picture(tmp_path / "val/fox/d.png")
    assert "fox is not a class" in refusal(image_folder, tmp_path, "val", fitted=train.fitted)


@pytest.mark.parametrize(
    ("name", "words"),
    [("cat/x.heic", "x.heic is not an image"), ("x.png", "x.png is in no class"), ("fox/.keep", "fox holds no images")],
)
def test_image_folder_refusals(tmp_path, name, words):
    picture(tmp_path / "cat/a.png"), picture(tmp_path / "dog/b.png"), write(tmp_path / name, "?")
    assert words in refusal(image_folder, tmp_path, val_fraction=0)


def test_a_cut_off_image_is_named(tmp_path):
    picture(tmp_path / "cat/a.png")
    file = picture(tmp_path / "dog/b.bmp", size=(99, 99))
    write(file, file.read_bytes()[:500])
    assert "b.bmp cannot be read" in refusal(everything, image_folder(tmp_path, val_fraction=0))


def test_a_pretrained_model_gets_whole_upright_images(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(tmp_path / "cat/a.png", exif=turned), picture(tmp_path / "dog/b.png", "L", 7)
    dataset = image_folder(tmp_path, val_fraction=0, processor=StandInProcessor("image_classification"))
    x, y = everything(dataset)
    assert x["pixel_values"].tolist() == [[9, 6, 255, 0, 0], [6, 9, 7, 7, 7]]
    assert (y.tolist(), dataset.facts["outputs"], dataset.fitted["classes"]) == ([0, 1], 2, ["cat", "dog"])
    assert "Use data=csv" in refusal(image_folder, tmp_path, processor=StandInProcessor("text_classification"))
