"""What every back end offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nonlin.ir.lower import Program

# launch(address of the loops, *inputs, *outputs). `loops.py` says what lies at the address.
# The arrays are there for a device whose memory has no addresses. Threads may share a launch.
Launch = Callable[..., None]


class Backend(Protocol):
    """One place where kernels run: a thread pool, or a GPU and its queue."""

    def load(self, program: Program, scalars: Sequence[float]) -> Launch:
        """A launch for any size and layout, which keeps its code alive. Each compiles once."""
