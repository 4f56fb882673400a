"""The cache that a host keeps from run to run."""

import os
from pathlib import Path

import pytest

from stagewise.storage import cache
from stagewise.storage.cache import cache_folder, cached, look_up, reserve, store


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Gives the content for a key, and whether it had to be made."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "cache"))

    def fetch(key):
        made = []
        content = cached(
            key, lambda own: made.append((own / "a").write_text(key * 1000)), lambda own: (own / "a").read_text()
        )
        assert content == key * 1000
        return bool(made)

    return fetch


def let_time_pass():
    """What follows is as a later run in a new process."""
    cache._ledger.cache_clear()
    for entry in cache_folder().iterdir():
        os.utime(entry, (0, 0))


def test_the_least_recently_used_entry_goes_first(fetch, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE_GB", "2.5e-6")
    assert fetch("a") and fetch("b")
    let_time_pass()
    assert [fetch(key) for key in "acab"] == [False, True, False, True]


def put(key):
    return store(key, lambda own: (own / "a").write_bytes(bytes(1000)), 1000)


def held(keys):
    return [key for key in keys if look_up(key, lambda _: True)]


def test_a_share_that_is_larger_than_the_cache_keeps_the_part_that_fits(fetch, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE_GB", "5.5e-6")
    assert put("another run's")
    let_time_pass()
    assert [key for key in range(9) if put(key)] == [0, 1, 2, 3, 4] == held(["another run's", *range(9)])
    let_time_pass()
    reserve(range(9))  # in the next run, the worker that lacks its tensors comes first
    assert not put(8) and held(range(9)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("is_full", [False, True])
def test_storing_does_not_look_at_every_entry_each_time(fetch, monkeypatch, is_full):
    assert all(put(("old", number)) for number in range(100))
    let_time_pass()
    monkeypatch.setenv("STAGEWISE_CACHE_GB", "5e-5" if is_full else "20")
    listings, usual = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or usual(path))
    assert all(store(number, lambda own: (own / "a").write_bytes(b"."), 1) for number in range(100))
    assert len(listings) < 1000


def test_a_damaged_entry_is_made_again_and_no_cache_is_no_error(fetch, monkeypatch):
    fetch("a")
    next(cache_folder().glob("*/a")).write_text("cut")
    assert fetch("a") and not fetch("a")
    for name, value in (("STAGEWISE_CACHE_GB", "0"), ("STAGEWISE_CACHE", os.devnull)):
        monkeypatch.setenv(name, value)
        assert fetch("b") and fetch("b")
