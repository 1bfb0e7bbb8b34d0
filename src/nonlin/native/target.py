"""The processor that code is generated for, and the one way into LLVM."""

import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

import llvmlite.binding as llvm

from nonlin.native.address_space import MIB, has_room, require_room
from nonlin.utils.locks import fork_safe_lock, on_own_thread

T = TypeVar("T")

# A new thread maps its stack, and glibc maps 128 MiB to make it a malloc arena.
_ROOM_FOR_A_THREAD = 256 * MIB

_lock = fork_safe_lock()
_holder = threading.local()


def with_llvm(action: Callable[[], T]) -> T:
    """Act alone, and beyond Ctrl-C, which could strike while llvmlite holds a lock of its own."""

    def alone() -> T:
        with _lock:
            try:
                _holder.is_inside = True
                return action()
            finally:
                _holder.is_inside = False

    if getattr(_holder, "is_inside", False):
        return action()
    return on_own_thread(alone) if has_room(_ROOM_FOR_A_THREAD) else alone()


class Target(NamedTuple):
    """A processor that code is generated for."""

    triple: str
    cpu: str
    features: frozenset[str]
    # A virtual machine may hide features that the processor's name implies.
    absent: frozenset[str] = frozenset()

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_mask_registers(self) -> bool:
        return "avx512bw" in self.features

    @property
    def vector_bits(self) -> int:
        return 512 if self.has_mask_registers else 256 if "avx2" in self.features else 128

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def missing(self) -> list[str]:
        """Instructions that are done in software here, with the same bits but slowly."""
        return [name for name in ("fma", "f16c") if self.is_x86 and name not in self.features]

    @property
    def instruction_set(self) -> str:
        if self.is_x86:
            return {512: "AVX-512", 256: "AVX2", 128: "SSE"}[self.vector_bits]
        return "NEON" if self.is_arm else "generic"

    def machine(self, *, optimizes: bool = True) -> llvm.TargetMachine:
        features = [f"+{name}" for name in sorted(self.features)]
        if self.is_x86:
            features += [*_X86_64, *(f"-{name}" for name in sorted(self.absent)), "-prefer-256-bit"]
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            # LLVM aborts the process if a kernel has an instruction that a named Arm model left
            # out, as Snapdragon X's does. The generic one's loops are about as quick.
            cpu=self.cpu if self.is_x86 else "generic",
            features=",".join(features),
            opt=2 if optimizes else 0,
            reloc="static" if self.is_x86 else "default",
            jit=True,
        )


# What every such processor has. A virtual one may give a 32-bit name, at which LLVM would abort.
_X86_64 = ("+64bit", "+cmov", "+cx8", "+sse2", "+x87")


@cache
def host() -> Target:
    return with_llvm(_detect)


def _detect() -> Target:
    require_room(MIB)
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        features = {}
    enabled = frozenset(name for name, present in features.items() if present)
    absent = frozenset(features) - enabled
    name = llvm.get_host_cpu_name() if features else "generic"  # which implies none
    return Target(llvm.get_process_triple(), name, enabled, absent)
