"""Run any programs on NumPy arrays through the text that a GPU would be sent.

emulator = Emulator("metal", programs)     # one compile for all
(y,) = emulator.evaluate(programs[0], [x], scalars)
"""

import copy
import ctypes

import numpy as np

from nonlin.backends.cpu import kernel as cpu
from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.cuda.kernel import MAX_THREADS
from nonlin.backends.gpu import grid, signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.layout import MASK_VIEW, plan_loops
from nonlin.backends.metal import kernel as metal
from nonlin.backends.metal.msl import METAL
from nonlin.dtypes import FLOAT64, MASK
from nonlin.frontends.numpy import TO_NUMPY, view_of
from support.emulation.build import build
from support.emulation.shaders import TorchLibrary

DIALECTS = {"cuda": CUDA, "metal": METAL}


class Runner:
    """A mask is an array of uint8. The loops follow the first output."""

    def run(self, program, inputs, outputs, scalars=()):
        views = [
            [MASK_VIEW if each.dtype == np.uint8 else view_of(each) for each in side]
            for side in (inputs, outputs)
        ]
        self.launch(program, plan_loops(*views), scalars, [*inputs, *outputs])

    def evaluate(self, program, inputs, scalars=()):
        """New row-major outputs, which start out as junk."""
        shape = np.broadcast_shapes(*(each.shape for each in inputs if each.dtype != np.uint8))
        outputs = [
            np.full(-(-int(np.prod(shape)) // 8), 0xA5, np.uint8)
            if dtype is MASK
            else np.full(shape, 12345, TO_NUMPY[dtype])
            for dtype in program.output_dtypes
        ]
        self.run(program, inputs, outputs, scalars)
        return outputs


class Cpu(Runner):
    """The CPU back end, to compare with."""

    def launch(self, program, loops, scalars, arrays):
        job = cpu.prepare(program, loops, scalars)
        job.run(1, loops.elements, [each.ctypes.data for each in arrays])


class Emulator(Runner):
    def __init__(self, target, programs, architecture=90):
        sources = [print_kernels(each, DIALECTS[target]) for each in programs]
        self.target = target
        self.kernels = dict(zip(programs, build(target, sources, architecture), strict=True))
        self._shaders = {}

    def launch(self, program, loops, scalars, arrays):
        if self.target == "cuda":
            planned = grid.plan_launch(program, loops, scalars, MAX_THREADS)
            self.launch_cuda(program, planned, [each.ctypes.data for each in arrays])
            return
        if program not in self._shaders:
            # A copy, or a real Mac would find the stand-in in the program's cache.
            self._shaders[program] = copy.copy(program)
            self._shaders[program].compiled = {}
        library = TorchLibrary(self.kernels[program])
        metal.Job(self._shaders[program], loops, scalars, lambda source: library).run(arrays)

    def launch_cuda(self, program, planned, addresses):
        kernel = self.kernels[program][signature.kernel_name(program, planned.kernel)]
        real = ctypes.c_double if program.compute is FLOAT64 else ctypes.c_float
        layout = (ctypes.c_int64 * grid.layout_capacity(program))(*planned.layout)
        for first_thread, threads in planned.batches:
            arguments = [
                *map(ctypes.c_void_p, addresses),
                *map(ctypes.c_int64, (planned.elements, first_thread)),
                *[layout] * bool(planned.layout),
                *map(real, planned.uniforms),
            ]
            kernel.run_on(arguments, grid.TILE, threads // grid.TILE)
