import subprocess
import sys
from pathlib import Path

from support.tools import need_module, need_program


def test_against_the_stub_driver():
    """In a process of its own, where no real driver has been loaded."""
    need_program("clang++")
    need_module("cuda.bindings.nvrtc")
    here = Path(__file__).parent
    # The stub goes in first: importing a CUDA build of PyTorch may load the real driver.
    start = (
        f"import sys; sys.path.insert(0, {str(here.parent)!r})\n"
        "import pytest, support.emulation.driver as stub\n"
        "stub.loaded = stub.StubDriver([90, 75, 999])\n"
        f"sys.exit(pytest.main(['-q', {str(here / 'stub_driver_cases.py')!r}]))"
    )
    done = subprocess.run([sys.executable, "-c", start], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
