"""LLVM IR text to machine code in this process."""

from __future__ import annotations

import llvmlite.binding as llvm

from nonlin.backends.cpu.target import Target
from nonlin.locks import fork_safe_lock

compile_lock = fork_safe_lock()


def parse(text: str, machine: llvm.TargetMachine, *, optimise: bool) -> llvm.ModuleRef:
    # A context of its own, or the module's constants would stay for the life of the process.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    if optimise:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return module


class Code:
    """Machine code, which is freed with this object."""

    def __init__(self, text: str, target: Target, *, optimise: bool = False) -> None:
        with compile_lock:
            machine = target.machine()
            module = parse(text, machine, optimise=optimise)
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with compile_lock:
            address: int = self._engine.get_function_address(name)
        return address
