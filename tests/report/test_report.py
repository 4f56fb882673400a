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
from playwright.sync_api import expect, sync_playwright

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.messages import events, protocol
from stagewise.report import live
from stagewise.report.charts import Scale
from stagewise.report.digest import Curve, Digest
from stagewise.report.page import RunPage
from stagewise.report.run import RunReport
from stagewise.report.steps import Span, TracedStep, WorkerStep, clock_offsets

from support.background import Background
from support.needs import need_programs
from support.runs import (
    TRAIN,
    arguments,
    compose,
    dataset,
    gated,
    layer,
    read_json,
    small_data,
    small_model,
    wait_until,
)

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


def test_an_open_page_follows_a_run_that_restarts_and_is_then_interrupted(tmp_path, browser, show):
    config = compose(tmp_path, "trainer.steps=100000", "trainer.checkpoint_every=3", model=gated(tmp_path))
    run = Background(config, tmp_path / "run").await_steps(1)
    opened = browser.new_page(viewport={"width": 900, "height": 300})
    opened.goto((tmp_path / "run" / "report.html").as_uri())
    expect(opened.locator("#verdict")).to_contain_text(re.compile("Step 7 of 100,000, with about .* left"), timeout=9e4)
    expect(opened.locator("#hosts")).to_contain_text(re.compile(r"0, 1\s*training"), timeout=9e4)
    expect(opened.locator("#loss polyline")).to_have_attribute("points", re.compile(r"^(\S+ ){7}$"), timeout=9e4)
    opened.mouse.wheel(0, 200)
    run.signal(1, signal.SIGKILL)
    (tmp_path / "open").touch()
    run.await_steps(15).signal(0, signal.SIGTERM)
    expect(opened.locator("h1")).to_contain_text("interrupted", timeout=9e4)
    assert opened.locator("meta[http-equiv=refresh]").count() == 0
    opened.wait_for_function("() => scrollY > 0")  # the reader keeps their place
    page = show(run.result().run_dir)
    assert re.search(r"(?s)interrupted by SIGTERM.*trainer\.resume=", page.inner_text("#verdict"))
    assert re.search(r"(?s)After step 7.*worker 1 was killed", page.inner_text("#restarts"))


def sample(step, text, **further):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say {HOSTILE}"}]
    return {"step": step, "prompt": prompt, "text": text, "reference": "<b>no</b>", "finish_reason": "stop", **further}


def test_samples_and_an_objectives_numbers_on_the_page_and_the_terminal(tmp_path, show, capsys):
    report = RunReport(tmp_path, make_spec(compose(tmp_path)), ())
    report.record(protocol.Sampled([sample(0, "blah", finish_reason="length")]))
    scored = {"data": "chats", "part": "all", "samples": 2, "tokens": 9}
    for step in (1, 2, 3):
        numbers = {"reward": step / 4, "train_margin": -step, "lr_group_0": 0.1}
        report.record(protocol.StepDone({"step": step, "loss": 0.0, **numbers, "samples": 1, "seconds": 1.0}))
        report.record(protocol.Sampled([sample(step, f"{HOSTILE}\x1b[2J\n{step}", reward=0.5)]))
        scores = {"val_loss": 1.0, "val_accuracy": 0.5, "val_reward": 0.1, "val_margin": 2}
        report.record(protocol.Evaluated({"step": step, **scores, "scored": scored}))
    report.finish(stagewise.RunResult(tmp_path, "completed"), None)
    page = show(tmp_path)
    cells = page.locator("#samples > table td").all_text_contents()
    newest = f"{HOSTILE}\\x1b[2J\n3reward 0.5"
    assert cells == [f"\N{HORIZONTAL ELLIPSIS} Say {HOSTILE}", "blah [cut off]", newest, "<b>no</b>"]
    assert page.locator("#samples details tr").count() == 2 and "validation token accuracy" in page.inner_text("dl")
    assert page.locator("#curves h3").all_inner_texts() == ["reward", "margin", "token accuracy"]
    assert [chart.locator("polyline").count() for chart in page.locator("#curves svg").all()] == [2, 2, 1]
    out = capsys.readouterr().out
    assert f"  answer     {HOSTILE}\\x1b[2J 3\n  reference  <b>no</b>\n  scores     reward 0.5\n" in out
    assert "val_accuracy 50.00% of tokens  val_reward 0.1  val_margin 2" in out


def test_the_live_page_tells_each_hosts_state(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(live, "_PAUSE_FOR_EACH_SECOND", 1)
    report = RunReport(tmp_path, make_spec(compose(tmp_path)), ())
    workers = [{"rank": rank, "host": host} for rank, host in enumerate("aab")]

    def shows(*states):
        def shown():
            table = (tmp_path / "report.html").read_text().partition('id="hosts"')[2].partition("</table>")[0]
            return re.findall(r">([^<]*)</td></tr>", table) == list(states)

        wait_until(shown, what=states)

    report._hosts.record(events.WorkersPlaced(None, None, workers))
    report.record(events.TrainingBegan(None))
    shows("training", "training")
    report.record(events.LinkFellSilent("between a and b", ["b"]))
    shows("training", "the link between a and b is silent")
    report.record(events.LinkReturned("between a and b", 5))
    shows("training", "training")
    report.record(events.HostDropped("b", "it fell silent"))
    report.record(events.Restarting("b was lost", ""))
    shows("restarting", "lost: it fell silent")
    report._hosts.record(events.WorkersPlaced(None, None, workers))
    shows("starting", "starting")
    report.finish(stagewise.RunResult(tmp_path, "completed"), None)


@given(st.floats(-1e38, 1e38), st.floats(0, 1e38))
def test_any_range_gets_a_few_ticks_inside_the_chart(low, extent):
    ticks = Scale(low, low + extent, 0, 100).ticks(5)
    assert 1 <= len(ticks) <= 6 and all(-0.1 <= place <= 100.1 for place, _ in ticks)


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
    digest = Digest(tmp_path).read_on()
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
