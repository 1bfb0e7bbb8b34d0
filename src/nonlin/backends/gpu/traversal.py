"""The bodies of the two kernels: which elements a thread takes. Threads never cooperate."""

from collections.abc import Sequence
from textwrap import indent

from nonlin.backends.gpu import signature
from nonlin.backends.gpu.dialect import Dialect
from nonlin.backends.gpu.element import scalar_parameters
from nonlin.backends.gpu.signature import STORAGE, Buffer
from nonlin.ir.lower import Program


class Traversal:
    """A printer of the functions that take a thread through its elements.

    In the templates, {x} is an operand's name, and {i} its place among those with strides.
    """

    def __init__(self, program: Program, dialect: Dialect) -> None:
        self._function = dialect.function
        self._inputs, self._outputs = signature.inputs(program), signature.outputs(program)
        self._arrays = signature.arrays(program)
        self._pointers = ", ".join(e.pointer(dialect.memory) for e in signature.operands(program))
        self._scalars = "".join(f", {scalar}" for scalar in scalar_parameters(program))
        self._passed = "".join(f", {scalar}" for scalar in signature.uniforms(program))

    def functions(self) -> list[str]:
        # A line is empty where there was nothing to say about masks.
        texts = (self._group(), self._contiguous(), self._strided())
        return [self._structs(), *("\n".join(filter(str.strip, t.splitlines())) for t in texts)]

    def _each(self, operands: Sequence[Buffer], array: str, mask: str, joint: str | int) -> str:
        """A template for each operand, joined by a string or on lines with this indent."""
        texts = (
            mask.format(x=operand.name)
            if operand.is_mask
            else array.format(
                x=operand.name, i=self._arrays.index(operand), T=STORAGE[operand.dtype]
            )
            for operand in operands
        )
        return (joint if isinstance(joint, str) else "\n" + " " * joint).join(filter(None, texts))

    def _structs(self) -> str:
        members = "Group<{T}> {x};", "unsigned int {x};"
        return (
            f"struct Inputs {{ {self._each(self._inputs, *members, ' ')} }};\n"
            f"struct Outputs {{ {self._each(self._outputs, *members, ' ')} }};"
        )

    def _group(self) -> str:
        lanes = self._each(self._inputs, "inputs.{x}.lane[i]", "(inputs.{x} >> i) & 1u", ", ")
        keep = "outputs.{x}.lane[i] = results.{x};", "outputs.{x} |= results.{x} << i;"
        return f"""
{self._function} Outputs on_group(Inputs inputs{self._scalars}) {{
  Outputs outputs = {{}};
  #pragma unroll
  for (int i = 0; i < WIDTH; ++i) {{
    const Results results = element({lanes}{self._passed});
    {self._each(self._outputs, *keep, 4)}
  }}
  return outputs;
}}"""

    def _contiguous(self) -> str:
        aligned = self._each(self._arrays, "is_aligned({x})", "", " && ")
        load_wide = "inputs[g].{x} = load_wide({x} + at);", "inputs[g].{x} = {x}[at >> 3];"
        store_wide = "store_wide({x} + at, outputs.{x});", "{x}[at >> 3] = outputs.{x};"
        return f"""
// A thread's groups lie a tile apart, so that neighbouring threads touch neighbouring bytes.
{self._function} void contiguous(Index worker, {self._pointers}, Index count{self._scalars}) {{
  const Index place = worker & (TILE - 1);
  const Index first = ((worker - place) * GROUPS + place) * WIDTH;
  if (first + ((GROUPS - 1) * TILE + 1) * WIDTH <= count && {aligned}) {{
    Inputs inputs[GROUPS];
    #pragma unroll
    for (int g = 0; g < GROUPS; ++g) {{
      const Index at = first + g * TILE * WIDTH;
      {self._each(self._inputs, *load_wide, 6)}
    }}
    #pragma unroll
    for (int g = 0; g < GROUPS; ++g) {{
      const Index at = first + g * TILE * WIDTH;
      const Outputs outputs = on_group(inputs[g]{self._passed});
      {self._each(self._outputs, *store_wide, 6)}
    }}
    return;
  }}
  #pragma unroll 1
  for (Index at = first; at < first + GROUPS * TILE * WIDTH && at < count; at += TILE * WIDTH) {{
{indent(self._one_by_one("at", "", "at + i"), "  ")}
  }}
}}"""

    def _one_by_one(self, start: str, find: str, offset: str) -> str:
        """The group that begins at `start`. `find` is a statement that `offset` depends on."""
        load = f"{{x}}[{offset}]", f"({{x}}[{start} >> 3] >> i) & 1u"
        store = f"{{x}}[{offset}] = results.{{x}};", "{x}_bits |= results.{x} << i;"
        return f"""\
  {self._each(self._outputs, "", "unsigned int {x}_bits = 0;", 2)}
  #pragma unroll 1
  for (int i = 0; i < WIDTH && {start} + i < count; ++i) {{
    {find}
    const Results results = element({self._each(self._inputs, *load, ", ")}{self._passed});
    {self._each(self._outputs, *store, 4)}
  }}
  {self._each(self._outputs, "", f"{{x}}[{start} >> 3] = {{x}}_bits;", 2)}"""

    def _strided(self) -> str:
        load_row = (
            "inputs.{x} = load_row({x} + start.offset[{i}], layout[1 + {i}]);",
            "inputs.{x} = {x}[first >> 3];",
        )
        store_row = (
            "store_row({x} + start.offset[{i}], layout[1 + {i}], outputs.{x});",
            "{x}[first >> 3] = outputs.{x};",
        )
        parameters = f"Index worker, {self._pointers}, Index count, Words layout{self._scalars}"
        return f"""
template <typename Words>
{self._function} void strided({parameters}) {{
  const Index first = worker * WIDTH;
  if (first >= count) return;
  const Place start = locate(first, layout);
  if (start.column + WIDTH <= layout[0]) {{
    Inputs inputs;
    {self._each(self._inputs, *load_row, 4)}
    const Outputs outputs = on_group(inputs{self._passed});
    {self._each(self._outputs, *store_row, 4)}
    return;
  }}
  // The group runs over the end of a row.
{self._one_by_one("first", "const Place place = locate(first + i, layout);", "place.offset[{i}]")}
}}"""
