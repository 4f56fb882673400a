"""report.html in a real browser, its verdict, and trace.json."""

import itertools
import json
import re
import shlex
import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

import stagewise
from stagewise import StagewiseError
from stagewise.report.metrics import Curve, Digest
from stagewise.report.page import RunPage
from stagewise.report.steps import Span, TracedStep, WorkerStep, clock_offsets

from support.background import Background
from support.needs import need_programs
from support.runs import TRAIN, arguments, compose, dataset, gated, layer, read_json, small_data, small_model

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>&amp;$x^$"
QUIET = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    need_programs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a copy of a directory's page that stands alone. Nothing may be logged, asked or fetched."""
    trouble, numbers = [], itertools.count()

    def show(directory):
        copy = shutil.copy(directory / "report.html", tmp_path / f"copied-{next(numbers)}.html")
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, trouble.append)
        page.on("request", lambda request: request.url == copy.as_uri() or trouble.append(request.url))
        page.goto(copy.as_uri())
        assert page.locator("script, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield show
    assert trouble == []


def rows(page, section):
    return [row.split("\t") for row in page.locator(f"#{section} tr").all_inner_texts()[1:]]


@pytest.mark.parametrize("workers", [2, 8])
def test_a_run(tmp_path, show, workers):
    data = small_data(val=dataset("vectors", seed=1))
    config = compose(tmp_path, f"partition.stages={workers}", "trainer.eval_every=5", data=data)
    result = stagewise.train(config, tmp_path / "run")
    page = show(result.run_dir)
    assert (result.verdict or "too unlike") in page.inner_text("#verdict")
    assert f"{result.final_loss:.4f}" in page.inner_text("dl")
    assert page.locator("#loss svg").bounding_box()["height"] > 200
    assert all(word in page.inner_text("#timeline") for word in ("forward", "backward", "waiting"))
    for colour in ("#0072b2", "#e69f00"):  # a box for each pass of each micro-batch, of which a step has 2 or 4
        assert page.locator(f'#timeline svg [style*="fill: {colour}"]').count() >= 2 * workers
    assert len(rows(page, "model")) == workers and "first" in page.inner_text("#model")
    assert page.inner_text("#model").count(" MB") == workers and page.inner_text("#links").count(" kB") >= workers
    page.click("#config summary")
    assert "eval_every: 5" in page.inner_text("#config")


def test_a_run_that_restarts_and_is_then_interrupted(tmp_path, show):
    config = compose(tmp_path, "trainer.steps=100000", "trainer.checkpoint_every=3", model=gated(tmp_path))
    run = Background(config, tmp_path / "run").await_steps(7)
    run.signal(1, signal.SIGKILL)
    (tmp_path / "open").touch()
    run.await_steps(15).signal(0, signal.SIGTERM)
    page = show(run.result().run_dir)
    assert re.search(r"(?s)interrupted by SIGTERM.*trainer\.resume=", page.inner_text("#verdict"))
    assert re.search(r"(?s)After step 7.*worker 1 was killed", page.inner_text("#restarts"))


def test_a_failed_run_whose_names_stay_text(tmp_path, show):
    model = small_model(last=layer("Trap", "raise", 30), note=layer("Identity", remark=HOSTILE))
    with pytest.raises(StagewiseError):
        stagewise.train(compose(tmp_path, model=model), run_dir := tmp_path / "<b>&")
    page = show(run_dir)
    assert "the trap has sprung" in page.inner_text("#verdict") and "<b>&" in page.inner_text("h1")
    assert HOSTILE in page.text_content("#config") and page.locator("svg").count() == 2
    assert len(read_json(run_dir, "summary.json")["workers"]) == 2


@pytest.mark.long
def test_a_sweep(tmp_path, start, show):
    swept = f"partition.placement=null,[0,0],'{HOSTILE}'"
    start(*TRAIN, "-m", *arguments(tmp_path, swept, "hydra.sweep.dir=sweep")).finish(1)
    page = show(tmp_path / "sweep")
    assert [row.count("completed") for row in page.locator("#jobs tr").all_inner_texts()[1:]] == [1, 1, 0]
    assert HOSTILE in page.inner_text("#failures") and "is not allowed" in page.inner_text("#failures")
    assert all(page.locator(f'#loss svg [style*="stroke: {colour}"]').count() for colour in ("#0072b2", "#e69f00"))
    speeds = [read_json(tmp_path / "sweep" / job, "summary.json")["samples_per_second"] for job in "01"]
    fastest = ("partition.placement=null", "partition.placement=[0,0]")[speeds.index(max(speeds))]
    assert fastest in shlex.split(page.inner_text("#fastest"))
    assert page.locator("#jobs a").first.get_attribute("href") == "./0/report.html"
    assert HOSTILE in show(tmp_path / "sweep" / "2").inner_text("#verdict")


@pytest.mark.long
def test_a_million_steps_make_a_small_page(tmp_path, show):
    with (tmp_path / "metrics.jsonl").open("w") as stream:
        stream.writelines(
            f'{{"step": {step}, "loss": {step % 97 / 97}, "samples": 1, "seconds": 0.1}}\n'
            for step in range(1, 10**6 + 1)
        )
    digest = Digest(tmp_path)
    RunPage().write(stagewise.RunResult(tmp_path, "completed", **digest.totals), digest)
    assert (tmp_path / "report.html").stat().st_size < 100_000 and "1,000,000" in show(tmp_path).inner_text("dl")


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=40), st.integers(1, 80))
def test_a_thinned_curve_keeps_its_extremes_and_its_order(values, repeats):
    curve = Curve()
    for step, value in enumerate(values * repeats):
        curve.add(step, value)
    steps, means, lows, highs = zip(*curve.points, strict=True)
    assert len(steps) <= 600 and list(steps) == sorted(set(steps))
    assert (min(lows), max(highs)) == (min(values), max(values))
    assert all(low - 1e-9 <= mean <= high + 1e-9 for low, mean, high in zip(lows, means, highs, strict=True))


@pytest.mark.long
def test_a_bad_cut_is_named_and_the_suggestion_cures_it(tmp_path):
    """The layers sleep, so that the outcome does not depend on the machine's load."""
    layers = {"first": layer("Linear", 8, 8), "slow": layer("Trap", "sleep", 0, 0.02, _repeat_=6)}
    model = {"layers": {**layers, "head": layer("Linear", 8, 4)}}
    settings = ["trainer.steps=4", "trainer.microbatches=6", "partition.cuts=[slow.0]"]
    bad = stagewise.train(compose(tmp_path, *settings, model=model), tmp_path / "bad")
    assert bad.verdict.startswith("Stage 1 (slow.0 .. head, worker 1) holds the run back")
    assert bad.suggestion == ["partition.cuts=[slow.3]"]
    good = stagewise.train(compose(tmp_path, *settings, *bad.suggestion, model=model), tmp_path / "good")
    assert not (good.verdict or "").startswith("Stage")


def test_slow_data_is_named(tmp_path):
    config = compose(tmp_path, "trainer.steps=4", data=small_data(train=dataset("Slow")))
    result = stagewise.train(config, tmp_path / "run")
    assert result.verdict.startswith("The data holds the run back") and result.suggestion == ["data.num_workers=2"]


def test_the_trace(reference, tmp_path):
    stagewise.train(compose(tmp_path, "partition.replicas=2"), tmp_path / "run")
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    tracks = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert [name.partition(" on ")[0] for name in tracks] == [f"worker {rank}" for rank in range(4)]
    assert len({span["pid"] for span in spans}) == 1  # or Perfetto would shuffle them
    sent, arrived = ([event["id2"]["local"] for event in events if event["ph"] == phase] for phase in "be")
    assert sent == arrived and len(set(sent)) == len(sent) > 0
    assert {span["args"]["step"] for span in spans} == {9, 10, 11, 12, 17, 18, 19, 20}
    assert {span["cat"] for span in spans} >= {"forward", "backward", "update", "data", "wait", "reduce"}
    for tid in range(1, 5):
        own = [span for span in spans if span["tid"] == tid]
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(own))
    forwards = {(span["tid"], span["name"]): span["ts"] for span in spans[::-1] if span["args"]["step"] == 17}
    assert forwards[1, "forward 0"] < forwards[2, "forward 0"] < forwards[1, "backward 0"]
    assert forwards[1, "data"] < forwards[3, "forward 2"] < forwards[4, "forward 2"]
    untraced = reference("trainer.trace_every=0")
    assert not (untraced / "trace.json").exists() and "No step was timed" in (untraced / "report.html").read_text()


@given(st.lists(st.floats(100, 1e6), min_size=1, max_size=5), st.floats(1e-4, 0.05), st.floats(1e-4, 0.05))
def test_clocks_are_aligned_to_within_half_a_round_trip_a_hop(later, there, back):
    clocks = [0.0, *later]
    workers = [WorkerStep([Span("forward", 0, 1, [])], {}, [], []) for _ in clocks]
    for rank in range(len(later)):
        for (sender, receiver), delay in (((rank, rank + 1), there), ((rank + 1, rank), back)):
            for key, queued in (("a", 0.0), ("b", 0.3)):
                workers[sender].sent.append((receiver, key, 5 + clocks[sender], 5 + clocks[sender]))
                workers[receiver].arrived.append((sender, key, 5 + delay + queued + clocks[receiver]))
    for hops, (found, true) in enumerate(zip(clock_offsets([TracedStep(1, workers)]), clocks, strict=True)):
        assert abs(found - true) <= hops * max(there, back) + 1e-6
