"""Launching a program through a library like that of `torch.mps.compile_shader`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nonlin.backends.gpu import signature
from nonlin.backends.gpu.grid import TILE, plan_launch
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.layout import Loops
from nonlin.backends.metal.msl import METAL
from nonlin.backends.protocol import KernelError
from nonlin.ir.lower import Program
from nonlin.locks import fork_safe_lock

MAX_THREADS = 2**31  # a thread's position has 32 bits, and nothing checks that

# PyTorch's own cache of pipelines has no lock.
_lock = fork_safe_lock()


class Job:
    """A launch that lacks only its buffers."""

    def __init__(
        self,
        program: Program,
        loops: Loops,
        scalars: Sequence[float],
        compile_shader: Callable[[str], Any],
    ) -> None:
        self._plan = plan = plan_launch(program, loops, scalars, MAX_THREADS)
        self._kernel = _kernels(program, compile_shader)[plan.kernel]
        self._group = min(TILE, self._kernel.max_threads_per_threadgroup)
        self._lists = [list(each) for each in (plan.layout, plan.uniforms) if each]

    def run(self, buffers: Sequence[Any]) -> None:
        for first_thread, threads in self._plan.batches:
            arguments = *buffers, self._plan.elements, first_thread, *self._lists
            self._kernel(*arguments, threads=threads, group_size=self._group)


def _kernels(program: Program, compile_shader: Callable[[str], Any]) -> Any:
    with _lock:
        if METAL.title not in program.compiled:
            source = print_kernels(program, METAL)
            try:
                library = compile_shader(source)
                kernels = {
                    each: getattr(library, signature.kernel_name(program, each))
                    for each in signature.KERNELS
                }
            except (RuntimeError, SyntaxError) as error:
                raise KernelError(f"Metal could not compile {program.name}: {error}") from error
            program.compiled[METAL.title] = library, kernels
        return program.compiled[METAL.title][1]
