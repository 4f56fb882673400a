"""The local commands and examples of the README and the docs run as written, and the packages keep apart."""

import re
import shlex
import subprocess
import sys

import pytest

from stagewise.cli import main

from support.runs import ROOT


@pytest.mark.parametrize("page", ["docs/training.md", "docs/partitions.md", "docs/recovery.md"])
def test_a_pages_examples(tmp_path, monkeypatch, page):
    """In this process, which spares each command the import of torch."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "bash" else ():
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True)[1:])
            with pytest.raises(SystemExit) as ending:
                main()
            assert ending.value.code == 0, line


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_launcher_never_imports_torch():
    packages = ("config", "planning", "storage", "net", "cluster", "report")
    source = ROOT / "src"
    files = [file for package in packages for file in (source / "stagewise" / package).rglob("[a-z]*.py")]
    modules = [".".join(file.relative_to(source).with_suffix("").parts) for file in files]
    check = f"import sys, stagewise.api, stagewise.invocation, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
