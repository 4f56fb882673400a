"""A resume knows its data again, and knows other data for other."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.training.datasets import Datasets
from stagewise.training.same_data import check_same_data

from support.data_files import write, write_idx
from support.runs import compose, dataset, small_data


def checked(config, facts, fitted=None):
    """Returns the warnings, and what a checkpoint would keep."""
    spec = make_spec(config)
    datasets = Datasets(spec, fitted)
    warnings = check_same_data(spec, datasets, datasets.sample(), facts)
    return warnings, json.loads(json.dumps(facts)), datasets.fitted


def own(name, **keywords):
    return {"_target_": f"support.changing.{name}", **keywords}


def resumed(tmp_path, before, now, *overrides):
    _, facts, _ = checked(compose(tmp_path, data=small_data(train=before)), {})
    return checked(compose(tmp_path, "trainer.resume=run", *overrides, data=small_data(train=now)), facts)[0]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (dataset("vectors"), dataset("vectors")),
        (dataset("Augmented"), dataset("Augmented")),
        (own("nudged"), own("nudged", by=1e-6)),
        (own("Flowing"), own("Flowing")),
    ],
)
def test_the_same_data_passes_in_silence_with_any_batch_size(tmp_path, before, now):
    assert resumed(tmp_path, before, now, "data.batch_size=5") == []


@pytest.mark.parametrize("node", [own("Drawn"), own("shuffled_when_opened"), own("Unreadable")])
def test_data_that_cannot_be_compared_passes_with_a_warning(tmp_path, node):
    (warning,) = resumed(tmp_path, node, node)
    assert "It is not known whether data.train is the data" in warning


def test_a_rare_augmentation_is_not_taken_for_other_data(tmp_path):
    for _ in range(3):
        assert len(resumed(tmp_path, own("Drawn", chance=0.02), own("Drawn", chance=0.02))) <= 1


@pytest.mark.parametrize(
    ("before", "now", "why"),
    [
        (dataset("vectors"), dataset("vectors", seed=1), "its samples differ"),
        (dataset("vectors"), dataset("vectors", count=51), "it has 51 samples, not 50"),
        (own("nudged"), own("nudged", index=333), "its samples differ"),
        (own("Drawn"), own("Drawn", seed=1), "its samples differ"),
        (own("Flowing"), own("Flowing", seed=1), "its samples differ"),
    ],
)
def test_other_data_is_refused(tmp_path, before, now, why):
    with pytest.raises(StagewiseError, match=rf"not the data that the run was trained on: {why}.*model\.weights=run"):
        resumed(tmp_path, before, now)


def test_allow_inexact_lets_other_data_through(tmp_path):
    (warning,) = resumed(tmp_path, dataset("vectors"), dataset("vectors", seed=1), "trainer.allow_inexact=true")
    assert "is not the data" in warning


def test_the_record_of_an_earlier_release_is_compared(tmp_path):
    facts = {"fingerprint": "50:3351679455"}  # as earlier checkpoints have it
    config = compose(tmp_path, "trainer.resume=run")
    assert checked(config, dict(facts))[0] == []
    assert "has no record of the data" in checked(config, {})[0][0]
    with pytest.raises(StagewiseError, match="its samples differ"):
        checked(compose(tmp_path, "trainer.resume=run", data=small_data(train=dataset("vectors", seed=1))), facts)


def table(folder, changed):
    rows = [f"{n},{n % 7},{'ab'[(n + (changed and n == 1234)) % 2]}\n" for n in range(3000)]
    return write(folder / "data", "id,x,y\n" + "".join(rows))


def text(folder, changed):
    return write(folder / "data", "a" * 9000 + "bc"[changed] + "a" * 9000)


def arrays(folder, changed):
    x = np.ones((3000, 4), np.float32)
    x[1234, 2] += 1e-3 * changed
    folder.mkdir()
    np.savez(folder / "data.npz", x=x, y=np.arange(3000) % 2)
    return folder / "data.npz"


def images(folder, changed):
    for number in range(20):
        (file := folder / "ab"[number % 2] / f"{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number + (changed and number == 7)).save(file)
    return folder


def idx(folder, changed):
    write_idx(folder, packed=False)
    content = bytearray((file := folder / "train-images-idx3-ubyte").read_bytes())
    content[5000] ^= changed
    file.write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("option", "make"), [("csv", table), ("text", text), ("npz", arrays), ("image_folder", images), ("mnist", idx)]
)
def test_a_shipped_format_is_known_whole_wherever_it_lies(tmp_path, option, make):
    def config(path, *more):
        target = ["data.target=y"] * (option == "csv")
        return stagewise.compose([f"data={option}", f"data.path={path}", "data.val=null", *target, *more])

    _, facts, fitted = checked(config(make(tmp_path / "first", False)), {})
    moved = make(tmp_path / "moved", False)
    shutil.rmtree(tmp_path / "first")
    if option == "csv":
        moved.write_bytes(moved.read_bytes().replace(b",", b";").replace(b"\n", b"\r\n"))
    assert checked(config(moved, "trainer.resume=run"), dict(facts), fitted)[0] == []
    with pytest.raises(StagewiseError, match="its content differs"):
        checked(config(make(tmp_path / "changed", True), "trainer.resume=run"), dict(facts), fitted)
    if option != "mnist":
        with pytest.raises(StagewiseError, match="other samples of it are held out"):
            checked(config(moved, "trainer.resume=run", "seed=1"), dict(facts), fitted)
