"""Windows under wine and AArch64 under qemu: a real CPython there gives this machine's bits."""

import json
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.tools import IS_STRESS, need_program

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/support/fingerprint.py"
REQUIRED = ["numpy", "llvmlite", "ml_dtypes", "tqdm"]
TORCH_NEEDS = [
    "filelock",
    "fsspec",
    "jinja2",
    "networkx",
    "setuptools",
    "sympy",
    "typing_extensions",
]

pytestmark = [
    pytest.mark.skipif(not IS_STRESS, reason="downloads; run make stress"),
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
    ),
]


def output_of(*command, **variables):
    """Wine's Python does not start unless its input and output are pipes."""
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env=os.environ | variables, timeout=1800
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def install_python(folder, system, *more):
    options = ["--yes", "--prefix", folder, "--platform", system, "--channel", "conda-forge"]
    create = need_program("micromamba"), "create", *options, "python=3.11", *more
    output_of(*create, CONDA_OVERRIDE_GLIBC="2.28")


def install_wheels(folder, tags, *packages):
    options = ["--target", folder, "--python-version", "3.11", "--only-binary", ":all:"]
    options += [f"--platform={each}" for each in tags]
    output_of(sys.executable, "-m", "pip", "install", *options, *packages)


def assert_same_results(printed, *arguments):
    found, expected = (
        json.loads(printed),
        json.loads(output_of(sys.executable, PROGRAM, *arguments)),
    )
    assert found == expected and len(found) > 150


def test_windows(tmp_path):
    wine, site = need_program("wine"), tmp_path / "site"
    install_python(tmp_path / "python", "win-64")
    install_wheels(site, ["win_amd64"], *REQUIRED, *TORCH_NEEDS)
    # pip judges PyTorch's requirements by the system that it runs on, so would want CUDA's.
    install_wheels(site, ["win_amd64"], "--no-deps", f"torch=={version('torch').partition('+')[0]}")
    settings = {
        "WINEPREFIX": str(tmp_path / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",  # wine's own C library lacks crealf
        "KMP_AFFINITY": "disabled",  # or PyTorch's OpenMP calls what wine lacks
        "PYTHONPATH": f"Z:{site};Z:{ROOT / 'src'}",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    python = wine, tmp_path / "python/python.exe"
    output_of(wine, "winecfg", "-v", "win10", **settings)
    info = output_of(*python, "-m", "nonlin", "info", **settings)
    assert "Windows" in info and "of PyTorch's threads" in info and "lacks" not in info
    assert_same_results(output_of(*python, f"Z:{PROGRAM}", "torch", **settings), "torch")
    shutil.rmtree(tmp_path)


def test_aarch64(tmp_path):
    """qemu keeps x86's strong order of memory accesses, so a missing barrier would not show."""
    qemu, home, site = need_program("qemu-aarch64"), tmp_path / "python", tmp_path / "site"
    install_python(home, "linux-aarch64", "sysroot_linux-aarch64=2.28", "libstdcxx")
    install_wheels(site, ["manylinux_2_28_aarch64", "manylinux2014_aarch64"], *REQUIRED)
    python = [qemu, "-L", home / "aarch64-conda-linux-gnu/sysroot"]
    python += ["-E", f"LD_LIBRARY_PATH={home / 'lib'}", home / "bin/python"]
    path = f"{site}:{ROOT / 'src'}"
    assert "NEON" in output_of(*python, "-m", "nonlin", "info", PYTHONPATH=path)
    assert_same_results(output_of(*python, PROGRAM, PYTHONPATH=path))
    shutil.rmtree(tmp_path)
