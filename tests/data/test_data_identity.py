"""New data is read as the training data was, and changed data is known to have changed."""

import csv
import itertools

import numpy as np
import pytest
import torch

from stagewise.data.csv_file import csv_file
from stagewise.data.npz import npz
from stagewise.errors import StagewiseError
from stagewise.worker.actions.predict import PredictionWriter

PIXELS = np.random.RandomState(0).randint(256, size=(12, 6, 6, 3))
FORMS = {"uint8": PIXELS.astype(np.uint8), "whole": PIXELS, "to 255": PIXELS.astype(np.float32), "to 1": PIXELS / 255}


def images(file, pixels, split, fitted=None):
    np.savez(file, x=pixels, y=np.arange(12) % 2)
    return npz(str(file), split, val_fraction=0, fitted=fitted)


@pytest.mark.parametrize(("trained", "given"), [pair for pair in itertools.product(FORMS, FORMS) if "uint8" in pair])
def test_the_same_images_give_the_same_input_in_any_type(tmp_path, trained, given):
    training = images(tmp_path / "a.npz", FORMS[trained], "train")
    torch.testing.assert_close(
        images(tmp_path / "b.npz", FORMS[given], "predict", training.fitted)[3][0], training[3][0]
    )


@pytest.mark.parametrize("other", [PIXELS / 127.5 - 1, PIXELS / 200])
def test_pixels_on_an_unknown_scale_are_refused(tmp_path, other):
    for trained, given in ((FORMS["uint8"], other), (other, FORMS["uint8"])):
        with pytest.raises(StagewiseError, match="not known how one becomes the other"):
            images(tmp_path / "b.npz", given, "predict", images(tmp_path / "a.npz", trained, "train").fitted)


def test_floats_up_to_255_are_not_taken_for_floats_up_to_1(tmp_path):
    for trained, given in itertools.permutations((FORMS["to 1"].astype(np.float32), FORMS["to 255"])):
        fitted = images(tmp_path / "a.npz", trained, "train").fitted
        with pytest.raises(StagewiseError, match="not known how one becomes the other"):
            images(tmp_path / "b.npz", given, "predict", fitted)
        assert images(tmp_path / "b.npz", trained / 4, "predict", fitted)[3][0].max() == (trained[3] / 4).max()


def test_a_change_at_the_end_of_a_large_file_is_noticed(tmp_path):
    x = np.zeros((40, 1 << 14), np.float32)
    np.savez(file := tmp_path / "a.npz", x=x, y=np.arange(40) % 2)
    fitted = npz(str(file)).fitted
    x[-1] = 1
    np.savez(file, x=x, y=np.arange(40) % 2)
    with pytest.raises(StagewiseError, match="has changed since training"):
        npz(str(file), "val", fitted=fitted)


@pytest.mark.parametrize("count", [7, 300])  # the second is past the lines that are read carefully
def test_predictions_keep_every_column_and_row(tmp_path, count):
    rows = [[f"r{n}", str(n % 5), "=SUM(A1)" if n else "plain", "ab"[n % 2]] for n in range(count)]
    for place in (count, count - 2, 3, 0):
        rows.insert(place, [""] * 4)
    (file := tmp_path / "a.csv").write_text(
        "\n".join(map(",".join, [["index", "size", "note", "kind"], *rows])) + "\n\n"
    )
    fitted = csv_file(str(file), target="kind", ignore=["index"]).fitted
    with PredictionWriter(tmp_path, csv_file(str(file), "predict", fitted=fitted)) as writer:
        for batch in torch.eye(2)[torch.arange(count) % 2].split(3):
            writer.add(batch, len(batch))
    header, *written = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header == ["index", "index (input)", "size", "note", "true_kind", "kind", "probability"]
    assert [row[1:6] for row in written] == [[cell.replace("=", "'=") for cell in (*row, row[3])] for row in rows]
    assert [row[0] for row in written if row[1]] == list(map(str, range(count)))
