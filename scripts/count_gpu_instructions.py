"""Print the CUDA kernels' machine instructions for each element, as a share of what memory allows.

    python scripts/count_gpu_instructions.py [activation ...]

It needs NVRTC and nvdisasm but no GPU, and measures no time.
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from nonlin.backends.cuda.compiler import image_for
from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.gpu import grid, signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, MASK
from nonlin.tools.catalog import VARIANTS, find_variant

PER_BYTE = 9.9  # what an H100 can issue while its memory moves one byte, at 3 TB/s
DTYPES = BFLOAT16, FLOAT16, FLOAT32
_WIDE_STORE = re.compile(r"STG\.E\S*\.128")
_NARROW = re.compile(r"(LDG|STG)\.E(?!\S*\.(128|U8))")  # a byte is a mask's


def passes(formula, dtype):
    """Forward and backward as a training step launches them."""
    wanted, arrays = tuple(range(formula.arity)), (dtype,) * formula.arity
    if pair := formula.masked(wanted):
        forward = pair.forward.program(dtype, arrays, (dtype, MASK))
        return [forward, pair.backward.program(dtype, (MASK, dtype), arrays)]
    forward = formula.program(dtype, arrays, (dtype,))
    return [forward, formula.vjp(wanted).program(dtype, (*arrays, dtype), arrays)]


def disassemble(image, name):
    """The kernel's lines: instructions and labels."""
    # The wheel's, since an older toolkit's cannot read a newer NVRTC's cubin.
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(each.locate() for each in files if each.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(image)
        text = subprocess.check_output([tool, "-c", path], text=True)
    body = text.partition(f"\n.text.{name}:\n")[2].partition("\n//----")[0]
    return [a or b for a, b in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", body, re.M)]


def wide_path(lines):
    """The longest way through all the wide stores that has no narrow access and no call."""
    places = {line: at for at, line in enumerate(lines) if line.startswith(".L")}
    best = {}  # from each line on: its wide stores, its length, and the next line
    for at, line in reversed(list(enumerate(lines))):
        guard, name = re.match(r"(@\S+ )?(\S+)", line).groups()
        is_certain = not guard and not re.search(r"BRA\S* !?U?P", line)
        if _NARROW.match(name) or (name.startswith("CALL") and is_certain):
            continue
        ways = [places[re.search(r"\.L\w+", line)[0]]] if name.startswith("BRA") else []
        ways += [at + 1] * (not (is_certain and (ways or name == "EXIT")))
        options = [(*best[to][:2], to) for to in ways if to in best] + [(0, 0, -1)] * (
            name == "EXIT"
        )
        if options:
            stores, length, to = max(options)
            best[at] = stores + bool(_WIDE_STORE.search(name)), length + (line not in places), to
    path = [0]
    while best[path[-1]][2] >= 0:
        path.append(best[path[-1]][2])
    return [lines[at] for at in path if lines[at] not in places]


def count(program, image):
    """Instructions for each element, and their share of the budget."""
    path = wide_path(
        disassemble(image, signature.kernel_name(program, signature.Kernel.CONTIGUOUS))
    )
    elements = grid.elements_per_thread(program, signature.Kernel.CONTIGUOUS)
    moved = sum(each.dtype.bits for each in signature.operands(program)) / 8
    stored = sum(each.size for each in program.output_dtypes) * elements
    assert 16 * sum(bool(_WIDE_STORE.search(each)) for each in path) == stored
    return len(path) / elements, len(path) / elements / (PER_BYTE * moved)


def main(names):
    print("| | " + " | ".join(map(str, DTYPES)) + " |\n" + "|---" * (1 + len(DTYPES)) + "|")
    for variant in map(find_variant, names):
        found = [
            [
                count(each, image_for(print_kernels(each, CUDA), 90))
                for each in passes(variant.formula, dtype)
            ]
            for dtype in DTYPES
        ]
        cells = [" / ".join(f"{share:.0%}" for _, share in pair) for pair in found]
        print(f"| {variant.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or VARIANTS)
