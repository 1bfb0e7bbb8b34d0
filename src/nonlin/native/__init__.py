"""Machine code for this process: LLVM, and a small language for writing runtime functions."""

import sys

from nonlin.native.address_space import MIB, require_room

if "llvmlite.binding" not in sys.modules:
    require_room(176 * MIB)  # LLVM's library takes 156, and allocates as it loads
