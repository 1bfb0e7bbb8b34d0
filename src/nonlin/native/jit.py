"""LLVM IR text to machine code in this process."""

import hashlib
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar

import llvmlite.binding as llvm

from nonlin.native.address_space import MIB, require_room
from nonlin.native.cpython import forever
from nonlin.native.target import Target, host, with_llvm
from nonlin.utils.errors import KernelError

K = TypeVar("K")
T = TypeVar("T")

# Lines of IR. The good register allocator takes quadratic time, so longer code gets the quick one.
_MOST_OPTIMIZED = 12_000

# An engine must be closed before its context, an order that the garbage collector does not keep.
# Nor may a collection wait for LLVM's lock. So dead code is queued, and freed by the next compile.
_retired: list[tuple[llvm.ExecutionEngine, llvm.ContextRef]] = []


def parse(
    text: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None
) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, context)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    if " = alloca " in text:  # loops are emitted in their final form; the runtime has variables
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return module


class Code:
    """Machine code, which lives as long as this object. `addresses` are those of `functions`."""

    def __init__(self, text: str, *functions: str, target: Target | None = None) -> None:
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.addresses = with_llvm(lambda: self._compile(text, target or host(), functions))

    def _compile(self, text: str, target: Target, functions: tuple[str, ...]) -> list[int]:
        while _retired:
            for resource in _retired.pop():
                resource.close()
        require_room(8 * MIB + 100 * len(text))  # at least twice the measured peak
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise KernelError(
                "nonlin compiles its kernels at run time, but this process may not map executable "
                "memory: look at systemd's MemoryDenyWriteExecute, SELinux's execmem, or macOS's "
                "hardened runtime"
            ) from error
        # In the global context, a module's constants would stay for the life of the process.
        machine = target.machine(optimizes=text.count("\n") < _MOST_OPTIMIZED)
        context = llvm.create_context()
        engine = llvm.create_mcjit_compiler(parse(text, machine, context), machine)
        # Code that is alive at exit is not dead: an exit handler may still call it.
        weakref.finalize(self, _retired.append, (engine, context)).atexit = False
        engine.finalize_object()
        return [engine.get_function_address(name) for name in functions]


def compiled_once(made: dict[K, T], key: K, make: Callable[[], T]) -> T:
    """`made[key]`, made by just one of the threads that ask for it."""

    def fill() -> None:
        if key not in made:
            made[key] = make()

    if key not in made:
        with_llvm(fill)
    return made[key]


def for_the_process(make: Callable[[], T]) -> Callable[[], T]:
    """Decorate a function whose one result holds code that is never to be freed."""
    made: dict[None, T] = {}
    return cache(wraps(make)(lambda: compiled_once(made, None, make)))


def compile_for_the_process(module: object, *functions: str) -> list[int]:
    """The addresses of a module's functions, whose code is never freed."""
    code = Code(str(module), *functions)
    forever(code)
    return code.addresses
