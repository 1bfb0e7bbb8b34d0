"""Outside programs and packages that some tests need."""

import importlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

IS_STRESS = bool(os.environ.get("NONLIN_STRESS"))
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses fork, signals or the C library")


def missing(name):
    """Skip on a developer's machine; fail in CI, which installs everything."""
    if os.environ.get("NONLIN_REQUIRE_TOOLS"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed", allow_module_level=True)


def need_program(name):
    return shutil.which(name) or missing(name)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(name)


def run_python(code, *, env=None, timeout=300, **options):
    """Run code in a new interpreter, require success, and give what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Exception ignored" not in done.stderr, done.stderr  # from a fork hook or a finalizer
    return done.stdout
