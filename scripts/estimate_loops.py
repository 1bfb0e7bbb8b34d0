"""Print llvm-mca's cycles for 8 elements of forward kernels, under each choice of strategy.

    python scripts/estimate_loops.py neoverse-v1 [activation ...]

It needs llvm-mca 17 or later on the path, and takes every load to hit the first cache.
"""

import re
import subprocess
import sys
from unittest.mock import patch

from nonlin.backends.cpu import strategy, tables
from nonlin.backends.cpu.loop import emit_loop
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nonlin.native import jit
from nonlin.native.target import Target
from nonlin.tools.catalog import find_variant

USUAL = ("leaky_relu", "hardswish", "sigmoid", "silu", "gelu")
AVX512 = "avx avx2 fma f16c bmi bmi2 avx512f avx512bw avx512dq avx512vl"
_RUNS = 100


def target_for(cpu):
    if cpu.startswith(("neoverse", "cortex", "apple")):
        return Target("aarch64-unknown-linux-gnu", cpu, frozenset(["neon"]))
    return Target("x86_64-unknown-linux-gnu", cpu, frozenset(AVX512.split()))


def cycles(program, target, registers=None):
    chosen = strategy.choose(program, target)
    if registers:
        chosen = chosen._replace(registers=registers, lanes=registers * target.vector_bits // 32)
    with patch.object(strategy, "choose", return_value=chosen):
        machine, text = target.machine(), emit_loop(program, target)
    assembly = machine.emit_assembly(jit.parse(text, machine))
    loop = re.search(r"\.LBB0_1:\n(.*?\.LBB0_1\n)", assembly, re.S)[1]
    command = [
        "llvm-mca",
        f"-mtriple={target.triple}",
        f"-mcpu={target.cpu}",
        f"-iterations={_RUNS}",
    ]
    log = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", log)[1]) / _RUNS * 8 / chosen.lanes


def cells(variant, target):
    def program(dtype):
        return variant.formula.program(dtype, (dtype,) * variant.arity, (dtype,))

    yield " / ".join(f"{cycles(program(FLOAT32), target, count):.1f}" for count in (2, 4, 8))
    for narrow in map(program, (BFLOAT16, FLOAT16)):
        with patch.object(tables, "repays_a_table", return_value=True):
            reader = tables.tabulate(narrow, target).reader
        both = [f"{cycles(each, target):.1f}" for each in (narrow, reader)]
        taken = tables.tabulate(narrow, target) is not None
        yield " / ".join(f"**{text}**" if i == taken else text for i, text in enumerate(both))


def main(cpu, *names):
    print("| | float32: 2 / 4 / 8 registers | bfloat16: computed / table | float16: the same |")
    for variant in map(find_variant, names or USUAL):
        print(f"| {variant.name} | {' | '.join(cells(variant, target_for(cpu)))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
