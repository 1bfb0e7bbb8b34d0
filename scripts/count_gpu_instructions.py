"""Print bytes and instructions per element of the CUDA kernels, from NVRTC's output for sm_90.

    python scripts/count_gpu_instructions.py [activation ...]

It needs no GPU, and measures no time.
"""

import re
import sys

from nonlin.backends.cuda.compiler import compile_for
from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.gpu import grid, signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.catalog import find_variant
from nonlin.dtypes import BFLOAT16, FLOAT32, MASK

USUAL = ("relu", "hardshrink", "hardsigmoid", "sigmoid", "silu", "gelu", "swiglu")


def passes(formula, dtype):
    """What inference and a training step launch."""
    wanted, arrays = tuple(range(formula.arity)), (dtype,) * formula.arity
    yield "forward", formula.program(dtype, arrays, (dtype,))
    if pair := formula.masked(wanted):
        yield "forward, writing the mask", pair.forward.program(dtype, arrays, (dtype, MASK))
        yield "backward, from the mask", pair.backward.program(dtype, (MASK, dtype), arrays)
    else:
        yield "backward", formula.vjp(wanted).program(dtype, (*arrays, dtype), arrays)


def counts(program):
    """Bytes moved and PTX instructions per element on the wide path, and registers per thread."""
    source, name = print_kernels(program, CUDA), signature.kernel_name(program, "contiguous")
    log = compile_for(source, 90, ["--ptxas-options=-v", "--no-cache"]).log
    registers = re.search(rf"properties for {name}\n.*?Used (\d+) registers", log, re.S)[1]
    # With that path always taken, the compiler drops the others.
    ptx = compile_for(re.sub(r"is_wide = .*;", "is_wide = true;", source), 90).ptx
    body = re.search(rf"\.entry {name}\(.*?^{{(.*?)^}}", ptx, re.S | re.M)[1]
    instructions = re.findall(r"(?:^|[{;])\s*(?:@\S+ )?([a-z][\w.]*)(?=[^;]*;)", body, re.M)
    accesses = re.findall(r"\b(?:ld|st)\.global\.(?:v(\d)\.)?[a-z](\d+)", body)
    moved = sum(int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses)
    elements = grid.elements_per_thread(program, "contiguous")
    return f"{moved / elements:g}", f"{len(instructions) / elements:.1f}", registers


def main(names):
    dtypes = (FLOAT32, BFLOAT16)
    columns = [f"{each} {what}" for each in dtypes for what in ("bytes", "instr.", "registers")]
    rows = [["Activation", "Pass", *columns], ["---"] * (2 + len(columns))]
    for variant in map(find_variant, names):
        for found in zip(*(passes(variant.formula, each) for each in dtypes), strict=True):
            cells = [cell for _, program in found for cell in counts(program)]
            rows.append([variant.name, found[0][0], *cells])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1:] or USUAL)
