"""Compiled images are kept on disk, and nothing that happens there can do more than cost time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import need_module

from nonlin.backends.cuda import cache, compiler

SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    return tmp_path / "nonlin" / "cuda"


def never():
    raise AssertionError("it was compiled again")


def test_the_key_has_source_options_compiler_and_architecture(folder, monkeypatch):
    need_module("cuda.bindings.nvrtc")
    real, compiled = compiler.compile_for, []
    monkeypatch.setattr(compiler, "compile_for", lambda *a: compiled.append(a) or real(*a))
    calls = [(SOURCE, 90), (SOURCE + "\n", 90), (SOURCE, 80), (SOURCE, 90, ["--fmad=false"])]
    first = [compiler.image_for(*each) for each in calls]
    assert [compiler.image_for(*each) for each in calls] == first and len(compiled) == 4
    assert first[0] == real(SOURCE, 90).image != first[2]
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    compiler.image_for(SOURCE, 90)
    assert len(compiled) == len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda e: b"", lambda e: e[:-1], lambda e: e[:-1] + b"!", lambda e: bytes(len(e))],
    ids=["empty", "cut short", "one byte", "zeros"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("a", lambda: b"image")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("a", lambda: b"again") == cache.fetch("a", never) == b"again"


def test_an_entry_under_another_name_is_not_taken(folder):
    cache.fetch("a", lambda: b"first"), cache.fetch("b", lambda: b"second")
    one, other = folder.iterdir()
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0]), one.write_bytes(contents[1])
    assert cache.fetch("a", lambda: b"rebuilt") == b"rebuilt"


@pytest.mark.parametrize("call", ["mkdir", "mkstemp", "replace", "home"])
def test_a_home_that_cannot_be_written_only_costs_time(folder, monkeypatch, call):
    def refuse(*args, **kwargs):
        raise RuntimeError("no home") if call == "home" else OSError(30, "Read-only file system")

    if call == "home":
        monkeypatch.delenv("XDG_CACHE_HOME"), monkeypatch.delenv("LOCALAPPDATA")
    monkeypatch.setattr({"mkstemp": cache.tempfile, "replace": os}.get(call, Path), call, refuse)
    assert [cache.fetch("a", lambda n=n: bytes(n)) for n in (1, 2)] == [bytes(1), bytes(2)]
    assert not list(folder.glob("*"))


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        before = set(folder.glob("*"))
        cache.fetch(name, lambda: bytes(1000))
        os.utime(*set(folder.iterdir()) - before, (age, age))
    cache.fetch("a", never), cache.fetch("d", lambda: bytes(1000))
    assert [cache.fetch(name, never) for name in "acd"] == [bytes(1000)] * 3
    assert len(list(folder.iterdir())) == 3


def test_ranks_may_race(folder):
    code = """
from nonlin.backends.cuda import cache
cache.MOST_BYTES = 500_000
for step in range(300):
    image = bytes([step % 9]) * 100_000
    assert cache.fetch(str(step % 9), lambda: image) == image
"""
    ranks = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [each.wait() for each in ranks] == [0] * 3
    assert 0 < sum(each.stat().st_size for each in folder.iterdir()) <= 500_000
