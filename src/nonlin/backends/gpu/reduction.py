"""The body of a summing kernel. A thread keeps its own sums, so threads still never cooperate."""

from nonlin.backends.gpu import signature
from nonlin.backends.gpu.dialect import Dialect
from nonlin.backends.gpu.element import narrowed, routine_function, scalar_parameters
from nonlin.backends.gpu.signature import STORAGE
from nonlin.ir import reduction
from nonlin.ir.lower import Program


def summing_functions(program: Program, dialect: Dialect) -> list[str]:
    real, outputs = STORAGE[program.compute], signature.outputs(program)
    summed = {output for index, output in enumerate(outputs) if program.is_summed(index)}
    totals = {
        output.dtype: reduction.total(program.compute, output.dtype)
        for output in outputs
        if output in summed
    }
    routines = [reduction.NEXT_HIGH, reduction.next_low(program), *totals.values()]

    def for_all(
        indent: int, *, array: str = "", mask: str = "", whole: str = "", sums: str = ""
    ) -> str:
        """{x} is an operand, {at} where it is at this step, {i} its place and {T} its type."""
        lines = []
        for index, operand in enumerate(signature.operands(program)):
            own = (mask if operand.is_mask else array) if operand.is_input else whole
            template, total = own, ""
            if operand in summed:
                parts = f"{operand.name}_sum[i].high, {operand.name}_sum[i].low"
                call = f"{totals[operand.dtype].name}({parts})"
                template, total = sums, narrowed(call, program.compute, operand.dtype)
            start = f"layout[1 + {index}] + place.offset[{index}]"
            fields = {"x": operand.name, "i": index, "T": STORAGE[operand.dtype], "total": total}
            lines.append(
                template.format(**fields, start=start, at=f"{start} + shift.offset[{index}]")
            )
        return (", " if not indent else "\n" + " " * indent).join(filter(None, lines))

    passed = "".join(f", {name}" for name in signature.uniforms(program))
    pointers = [operand.pointer(dialect.memory) for operand in signature.operands(program)]
    parameters = ", ".join(
        ["Index worker", *pointers, "Index count", "Words layout", *scalar_parameters(program)]
    )
    add = "{x}_sum[i] = plus({x}_sum[i], results.{x});"
    bit = "bit_at({x}, {at} + i * parallel[1 + {i}])"
    helpers = f"""\
struct Sum {{ {real} high; {real} low; }};

{dialect.function} Sum plus(Sum sum, {real} term) {{
  return {{next_high(sum.high, sum.low, term), next_low(sum.high, sum.low, term)}};
}}

{dialect.function} bool bit_at(const {dialect.memory}unsigned char* mask, Index at) {{
  return (mask[at >> 3] >> (at & 7)) & 1u;
}}"""
    load = "const Group<{T}> {x}_row = load_row({x} + {at}, parallel[1 + {i}]);"
    body = f"""\
template <typename Words>
{dialect.function} void summing({parameters}) {{
  const Index first = worker * WIDTH;
  if (first >= count) return;
  const Words reduced = layout + (1 + ARRAYS);
  const Words parallel = reduced + layout[0] * (1 + ARRAYS);
  Index steps = 1;
  for (int axis = 0; axis < layout[0]; ++axis) steps *= reduced[axis * (1 + ARRAYS)];
  Place place = locate(first, parallel);
  if (place.column + WIDTH <= parallel[0]) {{
    {for_all(4, sums="Sum {x}_sum[WIDTH] = {{}};")}
    for (Index step = 0; step < steps; ++step) {{
      const Place shift = locate(step, reduced);
      {for_all(6, array=load, whole="Group<{T}> {x}_row;")}
      #pragma unroll
      for (int i = 0; i < WIDTH; ++i) {{
        const Results results = element({for_all(0, array="{x}_row.lane[i]", mask=bit)}{passed});
        {for_all(8, whole="{x}_row.lane[i] = results.{x};", sums=add)}
      }}
      {for_all(6, whole="store_row({x} + {at}, parallel[1 + {i}], {x}_row);")}
    }}
    {for_all(4, sums="Group<{T}> {x}_row;")}
    #pragma unroll
    for (int i = 0; i < WIDTH; ++i) {{
      {for_all(6, sums="{x}_row.lane[i] = {total};")}
    }}
    {for_all(4, sums="store_row({x} + {start}, parallel[1 + {i}], {x}_row);")}
    return;
  }}
  // The group runs over the end of a row, so each element is taken as a group of its own.
  #pragma unroll 1
  for (Index own = first; own < first + WIDTH && own < count; ++own) {{
    const int i = 0;
    place = locate(own, parallel);
    {for_all(4, sums="Sum {x}_sum[1] = {{}};")}
    for (Index step = 0; step < steps; ++step) {{
      const Place shift = locate(step, reduced);
      const Results results = element({for_all(0, array="{x}[{at} + i]", mask=bit)}{passed});
      {for_all(6, whole="{x}[{at}] = results.{x};", sums=add)}
    }}
    {for_all(4, sums="{x}[{start}] = {total};")}
  }}
}}"""
    printed = [routine_function(r, program.compute, dialect, dialect.function) for r in routines]
    return [*printed, helpers, "\n".join(filter(str.strip, body.splitlines()))]
