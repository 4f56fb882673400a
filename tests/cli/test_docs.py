"""The local commands and examples of the README and the docs run as written, and the reference is whole."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request

import pytest

import stagewise
from stagewise.cli import main

from support.chats import write_jsonl
from support.config_reference import reference, schema_types
from support.data_files import write
from support.needs import downloaded, need
from support.runs import BIN, ROOT, wait_until
from support.shallow import shallow

PAGES = {str(page.relative_to(ROOT)): page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
ELSEWHERE = re.compile(r"topology=(slurm|manual|cloud|ssh)|action=serve|-sc install")  # tests of their own run these
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAKES_MINUTES = re.compile(r"experiment=(fashion_mnist|chat|dpo|grpo)|model=huggingface")


def examples(text):
    """In order: ("file", text) for a block that begins with its name, ("python", text) and ("command", words)."""
    for language, block, inline in re.findall(
        r"(?s)```(\w+)\n(.*?)```|`((?:python train\.py|tensorboard) [^`]*)`", text
    ):
        if re.match(r"# \S+\.(py|yaml)\n", block):
            yield "file", block
        elif language == "python":
            yield "python", block
        for line in block.splitlines() if language == "bash" else [inline]:
            if line.strip().startswith(("python train.py", "tensorboard")) and not ELSEWHERE.search(line):
                yield "command", shlex.split(line, comments=True)


def write_example(directory, block):
    write(directory / block.partition("\n")[0].removeprefix("# "), block)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The files that the pages take the reader to have."""
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{n % 2 * 3 + n / 80},{('elm', 'oak')[n % 2]}\n" for n in range(80))
    write(tmp_path / "mine.csv", f"height,species\n{rows}")
    reviews = "".join(f"{n},It was {('dull', 'great')[n % 2]} on day {n},{('bad', 'good')[n % 2]}\n" for n in range(20))
    write(tmp_path / "reviews.csv", f"id,text,label\n{reviews}")
    write_jsonl(tmp_path / "chats.jsonl", ({"prompt": f"What is {n}?", "completion": "A number."} for n in range(4)))
    write(tmp_path / "new.csv", "height\n3.5\n")
    write(tmp_path / "book.txt", "It was a dark and stormy night, and the pipeline was full. " * 40)
    for kind, block in examples(PAGES["docs/models.md"]):
        if kind == "file":
            write_example(tmp_path, block)
    return tmp_path


@pytest.mark.long
@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if any(examples(text))))
def test_a_pages_examples(project, monkeypatch, start, transformers_imported, page):
    for kind, example in examples(PAGES[page]):
        if kind == "file":
            write_example(project, example)
        elif kind == "python":
            exec(example, {})
        elif example[0] == "tensorboard":
            assert {"loss", "val_loss"} <= served_curves(start(BIN / example[0], *example[1:]))
        else:
            run_train_py(monkeypatch, example[1:])


def run_train_py(monkeypatch, words):
    """In this process, which spares each command the import of torch."""
    line = " ".join(words)
    need(FASHION_MNIST not in line or os.path.isdir(FASHION_MNIST), "needs Debian's dataset-fashion-mnist")
    if "experiment=chat" in words:
        words = [*words, "data.batch_size=2", "data.val=null", "trainer.eval_every=null"]
    if {"experiment=dpo", "experiment=grpo"} & set(words):
        words = [*words, f"model.name={SMOLLM2}", "data.batch_size=1", "data.val=null", "trainer.eval_every=null"]
    if {"action=generate", "action=chat"} & set(words) and "max_new_tokens" not in line:
        words = [*words, "generate.max_new_tokens=8"]  # after two steps, a model may not know to stop
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello!\n"))
    if hub_name := re.search(r"model\.name=(\S+)", line):
        downloaded(hub_name[1])
    if f"model.name={SMOLLM2}" in words:  # experiment=chat runs the whole of it
        words = [word.replace(SMOLLM2, shallow(SMOLLM2)) for word in words]
    if "model=huggingface" in words and "data=text" in words:
        words = [*words, "data.batch_size=2"]
    monkeypatch.setattr(sys, "argv", [*words, "trainer.steps=2"] if TAKES_MINUTES.search(line) else words)
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 0, line


def served_curves(tensorboard):
    address = r"http://localhost:\d+/"
    wait_until(lambda: re.search(address, tensorboard.err) or tensorboard.process.poll() is not None)
    assert tensorboard.process.poll() is None, tensorboard
    url = re.search(address, tensorboard.err)[0] + "data/plugin/scalars/tags"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def curves():
        with direct.open(url) as answer:
            return {name for run in json.load(answer).values() for name in run}

    wait_until(lambda: "val_loss" in curves(), what="TensorBoard to read the run")
    return curves()


def benchmark(start, name, *arguments):
    return start(sys.executable, ROOT / "benchmarks" / f"{name}.py", *arguments).finish(seconds=600).out


@pytest.mark.long
def test_the_simulated_table_is_what_its_benchmark_prints(start):
    table = "\n".join(line for line in benchmark(start, "scaling").splitlines() if line.startswith("|"))
    assert "| 256 |" in table and table in PAGES["docs/performance.md"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("throughput --rounds 1 --quick mlp", "| pipelining, 1F1B |"),
    ],
)
def test_a_benchmark_still_runs(start, command, words):
    """Its figures are not judged."""
    assert words in benchmark(start, *command.split())


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / name).parent / path if path else ROOT / name
            assert target.exists(), f"{name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{name}: {anchor}"
    assert set(re.findall(r"docs/\w+\.md", PAGES["README.md"])) == PAGES.keys() - {"README.md"}


def test_the_reference_has_every_key_of_the_schema():
    page = PAGES["docs/config.md"]
    assert page == reference(), "run `make docs`"
    sections = {"optimizer", "lr_scheduler"}
    assert schema_types().keys() - sections <= set(re.findall(r"^\| `([\w.]+)`", page, re.MULTILINE))


def test_the_public_api_is_documented():
    assert [name for name in stagewise.__all__ if f"`{name}" not in PAGES["docs/python.md"]] == []
    assert all(getattr(stagewise, name) for name in stagewise.__all__)


def test_the_python_entry_point_never_imports_torch():
    """The import contracts cover the rest of the launcher; this module has imports that it puts off."""
    check = "import sys, stagewise.cli.api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
