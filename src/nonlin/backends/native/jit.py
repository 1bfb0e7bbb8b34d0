"""LLVM IR text to machine code in this process."""

from __future__ import annotations

import weakref

import llvmlite.binding as llvm

from nonlin.backends.native.target import Target
from nonlin.locks import fork_safe_lock

compile_lock = fork_safe_lock()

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

    def __init__(self, text: str, target: Target, *functions: str) -> None:
        with compile_lock:
            while _retired:
                for resource in _retired.pop():
                    resource.close()
            # In the global context, a module's constants would stay for the life of the process.
            machine, context = target.machine(), llvm.create_context()
            engine = llvm.create_mcjit_compiler(parse(text, machine, context), machine)
            weakref.finalize(self, _retired.append, (engine, context))
            engine.finalize_object()
            self.addresses: list[int] = [engine.get_function_address(name) for name in functions]
