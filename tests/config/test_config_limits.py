"""Configs that would never end get one line."""

import pytest
import yaml

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec


def refusal(tmp_path, overrides, **files):
    (tmp_path / "experiment").mkdir()
    for name, content in files.items():
        (tmp_path / "experiment" / f"{name}.yaml").write_text("# @package _global_\n" + yaml.safe_dump(content))
    with pytest.raises(StagewiseError) as caught:
        make_spec(stagewise.compose([*["experiment=a"] * bool(files), *overrides], tmp_path))
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400
    return str(caught.value)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a": {"defaults": ["a"]}}, "experiment/a.yaml includes itself (experiment/a -> experiment/a)"),
        ({"a": {"defaults": ["b"]}, "b": {"defaults": ["a"]}}, "experiment/a -> experiment/b -> experiment/a"),
        (
            {"a" * n: {"defaults": [f"{'a' * (n + 1)}@{side}" for side in "xy" * (n < 25)]} for n in range(1, 26)},
            "1,000",
        ),
    ],
    ids=["itself", "each other", "doubling"],
)
def test_includes(tmp_path, files, words):
    assert words in refusal(tmp_path, [], **files)


@pytest.mark.parametrize(
    "override",
    ["+a=" + "[" * 2000 + "]" * 2000, "+a=" + "{b:" * 2000, "+" + "a." * 2000 + "a=1", "seed=" + "${" * 2000],
    ids=["lists", "dicts", "keys", "interpolations"],
)
def test_deep_overrides(tmp_path, override):
    assert "may nest 32 deep" in refusal(tmp_path, [override])


@pytest.mark.parametrize(
    "keys",
    [
        {"k0": "x", **{f"k{n + 1}": f"${{k{n}}}" * 10 for n in range(10)}},
        {"k0": "x", **{f"k{n + 1}": [f"${{k{n}}}"] * 10 for n in range(10)}},
        {"k0": "x", **{f"k{n + 1}": f"${{oc.select:k{n},y}}" * 10 for n in range(10)}},
        {"k0": "x" * 100_000, "k1": "${k0}" * 100},
        {"k0": "x", **{f"k{n:04}": f"${{k{n + 1:04}}}" for n in range(1, 200)}},
        {"k0": ["${k1}"], "k1": ["${k0}"]},
        {"k0": "${" * 2000},
    ],
    ids=["text", "lists", "resolver", "long", "chain", "circle", "nested"],
)
def test_interpolations(tmp_path, keys):
    assert "is too complex" in refusal(tmp_path, [], a=keys)


@pytest.mark.parametrize("key", ["seed", "trainer.steps"])
def test_a_number_that_is_too_large_is_told_its_limit(tmp_path, key):
    assert "up to 9,223,372,036,854,775,807" in refusal(tmp_path, [f"{key}={2**64}"])
