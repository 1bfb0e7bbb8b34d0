"""GPU source, unchanged, compiled for the host behind a shim."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from support.tools import need_program

HERE = Path(__file__).parent
_SHIMS = {"cuda": "cuda_shim.h", "metal": "metal_stdlib"}
_ENTRY = re.compile(r"^(?:extern \"C\" __global__|kernel|\[\[kernel\]\]) void .*?(\w+)\(\n", re.M)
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

    def run(self, slots, inner, outer=1):
        """`slots` is the address of an array that holds the address of each argument."""
        self.size[:] = inner, outer, 1
        self._function(slots)

    def run_on(self, arguments, inner, outer=1):
        """The same, given each argument as a ctypes object."""
        assert len(arguments) == len(self.parameters)
        slots = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.run(ctypes.addressof(slots), inner, outer)


def build(target, sources, architecture=90):
    """For each source, its kernels by name. All are compiled at once."""
    parts, found = [f"#include <{_SHIMS[target]}>"], []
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
    flags = [*_FLAGS, f"-I{HERE}", f"-D__CUDA_ARCH__={architecture}0"]
    library = compile_library("\n".join(parts), *flags)
    return [
        {
            name: HostKernel(library, f"run_{index}_{name}", [each.strip() for each in parameters])
            for name, parameters in entries.items()
        }
        for index, entries in enumerate(found)
    ]
