"""CPU vector units, through LLVM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nonlin.backends.cpu.lookup import emit_lookup
from nonlin.backends.cpu.loop import emit_loop
from nonlin.backends.cpu.runtime import runtime, sum_walk
from nonlin.backends.cpu.runtime.job import pack_job
from nonlin.backends.native.cpython import builtin
from nonlin.backends.native.jit import Code, compiled_once, for_the_process
from nonlin.backends.native.target import host
from nonlin.backends.protocol import Launch
from nonlin.backends.threads import get_num_threads
from nonlin.dtypes import MASK
from nonlin.ir.lower import Program


class Cpu:
    """`team` gives a number of our own threads, or the address of a framework's parallel-for."""

    def __init__(self, team: Callable[[], int] = get_num_threads) -> None:
        self._team = team

    @staticmethod
    def source(program: Program) -> str:
        return emit_loop(program, host())

    def load(self, program: Program, scalars: Sequence[float]) -> Launch:
        arguments = program.encoded_uniforms(scalars)
        return self.bind(*job_of(program), arguments)

    def load_table(self, table: bytes) -> Launch:
        """A launch that maps each byte through 256 entries."""
        code = _lookup_code()
        return self.bind(code, pack_job(code.addresses[0], 64, 1), table)

    def bind(self, code: Code, job: bytes, arguments: bytes) -> Launch:
        return builtin(runtime().launch, (job + arguments, self._team, code))


def job_of(program: Program) -> tuple[Code, bytes]:
    names = ["loop"] if program.sums is None else ["loop", "finish"]
    code = compiled_once(program.compiled, Cpu, lambda: Code(Cpu.source(program), *names))
    job = code.addresses[0], 16 if len(program.nodes) < 20 else 8, len(program.input_dtypes)
    if program.sums is None:
        return code, pack_job(*job)
    marks = [*(each is MASK for each in program.input_dtypes), *program.sums]
    marked = sum(mark << index for index, mark in enumerate(marks))
    return code, pack_job(*job, (sum_walk(), code.addresses[1], marked))


@for_the_process
def _lookup_code() -> Code:
    return Code(emit_lookup(host()), "loop")
