"""Whatever depends on one 16-bit input alone has 65,536 values, and can be looked up.

The program's own arithmetic fills the tables, so they have its bits.
"""

from typing import NamedTuple

from nonlin.backends.cpu.strategy import repays_a_table
from nonlin.dtypes import FLOAT32
from nonlin.ir.graph import Kind, Node, node, ordered, substitute
from nonlin.ir.lower import Program
from nonlin.native.target import Target

ENTRIES = 1 << 16
_MOST = 2  # a value and its derivative. Any more would not stay in the cache


class Tabulated(NamedTuple):
    """A program split into one that fills tables, and one that reads them."""

    filler: Program  # its outputs are the tables
    reader: Program  # it takes them, interleaved, after its own arguments
    filled: dict[bytes, bytes]  # from the program's arguments to the reader's


def tabulate(program: Program, target: Target) -> Tabulated | None:
    if program.compute is not FLOAT32 or all(dtype.bits != 16 for dtype in program.input_dtypes):
        return None
    sources: dict[Node, frozenset[int]] = {}
    for current in program.nodes:
        own = [current.attr] if current.op in ("input", "flag") else []
        sources[current] = frozenset(own).union(*(sources[arg] for arg in current.args))
    is_whole = len(program.results) == 1 and program.output_dtypes[0].bits == 16
    is_whole = is_whole and not program.sums and len(sources[program.results[0]]) == 1
    mixed = [arg for node in program.nodes if len(sources[node]) > 1 for arg in node.args]
    chosen = [
        node
        for node in dict.fromkeys([*mixed, *program.results])
        if node.kind is Kind.REAL and len(sources[node]) == 1
        if program.input_dtypes[min(sources[node])].bits == 16
        if repays_a_table(ordered([node]), target, is_stored=is_whole)
    ]
    if not 0 < len(chosen) <= _MOST:
        return None
    dtype = program.output_dtypes[0] if is_whole else FLOAT32
    table = len(program.uniform_nodes) * FLOAT32.size, dtype, len(chosen)
    lookups = {
        current: node("lookup", attr=(min(sources[current]), index, *table))
        for index, current in enumerate(chosen)
    }
    reader = program.giving(
        substitute(program.results, lookups), program.output_dtypes, program.sums
    )
    return Tabulated(program.giving(chosen, [dtype] * len(chosen)), reader, {})
