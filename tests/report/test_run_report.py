"""What a run tells and records when its terminal or its disk is not the usual."""

import builtins
import io
import resource
import sys

import pytest

from stagewise.config.spec import make_spec
from stagewise.report.page import RunPage
from stagewise.report.records import RecordFile
from stagewise.report.run import RunReport
from stagewise.report.terminal import ProgressView, say
from stagewise.storage.result import RunResult

from support.runs import compose, metrics


def test_a_notebook_without_widgets_gets_lines(monkeypatch, capsys, recwarn):
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    view = ProgressView(1)
    view.step(1, 0.5, 8, 1.0)
    view.close()
    assert capsys.readouterr().out.startswith("step 1/1  loss 0.5000") and not recwarn


def test_a_report_that_was_cut_short_is_not_announced(tmp_path, monkeypatch, capsys):
    def write_half(*_):
        (tmp_path / "report.html").write_text("<ht")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(RunPage, "write", write_half)
    report = RunReport(tmp_path, make_spec(compose(tmp_path)), ())
    report.finish(RunResult(tmp_path, "completed", steps=3), None)
    shown = capsys.readouterr()
    assert "report.html cannot be written: No space left" in shown.err and "Report:" not in shown.out
    assert not (tmp_path / "report.html").exists()


def test_a_line_that_the_disk_cut_short_is_whole_before_a_checkpoint_counts(tmp_path):
    file, limits = RecordFile(tmp_path / "metrics.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            file.add({"step": 1})
        with pytest.raises(OSError, match="too large"):
            file.sync()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.add({"step": 2})
    file.close()
    assert metrics(tmp_path) == [{"step": 1}, {"step": 2}]


def test_a_terminal_that_lacks_a_letter(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    say("café")
    assert shown.getvalue() == b"caf\\xe9\n"
