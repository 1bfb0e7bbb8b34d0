"""Metal source, unchanged, compiled for the host behind a shim."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support.tools import missing, need_program

HERE = Path(__file__).parent
_ENTRY = re.compile(r"^(?:kernel|\[\[kernel\]\]) void .*?(\w+)\(\n", re.M)
_FLAGS = [
    "-std=c++14",
    "-O0",  # compiling costs more than running
    # As Metal's safe mode does, fuse within a statement. The kernels must leave nothing to fuse.
    "-ffp-contract=on",
    "-march=native",
    # A misaligned wide access is a fault on a GPU.
    "-fsanitize=alignment",
    "-fsanitize-trap=alignment",
    # Clang lets only a C-style cast change the address space.
    "-Werror=old-style-cast",
    "-Wno-unknown-attributes",
    "-Wno-duplicate-decl-specifier",
]


class CompileError(Exception):
    pass


def compile_library(text, *flags):
    """C++ as a loaded library. Its functions keep the GIL, so its globals need no lock."""
    if os.name != "posix":
        missing("a POSIX toolchain")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "host.so"
        command = [need_program("clang++"), "-shared", "-fPIC", *flags, "-o", path, "-xc++", "-"]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        if done.returncode:
            raise CompileError(done.stderr[:4000])
        return ctypes.PyDLL(str(path))


class HostKernel:
    """An entry point. `parameters` are its declarations, as the source has them."""

    def __init__(self, library, symbol, parameters):
        self._function = getattr(library, symbol)
        self._function.argtypes = [ctypes.c_void_p]
        self.parameters = parameters
        self.position, self.size = (
            (ctypes.c_uint * 3).in_dll(library, name) for name in ("host_position", "host_size")
        )

    def run_on(self, arguments, inner, outer=1):
        """Each argument is a ctypes object."""
        assert len(arguments) == len(self.parameters)
        self.size[:] = inner, outer, 1
        self._function((ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments)))


def build(sources):
    """For each source, its kernels by name. All are compiled at once."""
    if not sources:
        return []
    parts, found = ["#include <metal_stdlib>"], []
    for index, source in enumerate(sources):
        entries = {
            match[1]: source[match.end() :].partition(") {\n")[0].split(",\n")
            for match in _ENTRY.finditer(source)
        }
        found.append(entries)
        parts += [f"#define {name} {name}_{index}" for name in entries]
        parts += [f"namespace source_{index} {{", source]
        for name in entries:
            parts += [
                f'extern "C" void run_{index}_{name}(void** slots) {{',
                f"  host::launch({name}, slots, &host_position, host_size);\n}}\n#undef {name}",
            ]
        parts.append("}")
    library = compile_library("\n".join(parts), *_FLAGS, f"-I{HERE}")
    return [
        {
            name: HostKernel(library, f"run_{index}_{name}", [each.strip() for each in parameters])
            for name, parameters in entries.items()
        }
        for index, entries in enumerate(found)
    ]
