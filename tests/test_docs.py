"""Every code block in the manual runs, and what the manual lists is what exists."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest

import nonlin
from nonlin.tools import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@every_page
def test_python_blocks_run(page, monkeypatch):
    monkeypatch.setattr("nonlin.backends.threads.cell.value", 0)
    scope = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), scope)


@every_page
def test_commands_are_accepted(page, monkeypatch):
    """The quick ones run. Measurements, which take minutes or a download, are only parsed."""
    if page.name != "command-line.md":
        for command in (cli.bench_command, cli.audit_command):
            monkeypatch.setattr(command, "run", lambda args: 0)
    monkeypatch.setattr(sys, "argv", ["nonlin"])
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "nonlin":
            assert cli.main(words) == 0
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python":
            assert (ROOT / words[0]).exists()
        else:
            assert program == "pip"


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_every_activation_and_operation_is_listed():
    listed = (ROOT / "docs/activations.md").read_text()
    assert [name for name in nonlin.activations if f"| `{name}(" not in listed] == []
    listed = (ROOT / "docs/your-own.md").read_text()
    assert [name for name in nonlin.ops.__all__ if f"`{name}" not in listed] == []


def test_the_readme_shows_the_real_hardshrink():
    source = inspect.getsource(nonlin.hardshrink._definition.function)
    _, head, _, body = source.replace(": Value", "").replace(" -> Value", "").splitlines()
    assert f"{head}\n{body}\n" in (ROOT / "README.md").read_text()
