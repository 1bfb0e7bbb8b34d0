"""The body of a summing kernel. A thread keeps its own sums, so threads still never cooperate."""

from __future__ import annotations

from nonlin.backends.gpu import signature
from nonlin.backends.gpu.dialect import Dialect
from nonlin.backends.gpu.element import narrowed, routine_function, scalar_parameters
from nonlin.backends.gpu.signature import STORAGE
from nonlin.ir import reduction
from nonlin.ir.lower import Program


def summing_functions(program: Program, dialect: Dialect) -> list[str]:
    real, outputs = STORAGE[program.compute], signature.outputs(program)
    summed = {each for index, each in enumerate(outputs) if program.is_summed(index)}
    totals = {
        each.dtype: reduction.total(program.compute, each.dtype)
        for each in outputs
        if each in summed
    }
    routines = [reduction.NEXT_HIGH, reduction.next_low(program), *totals.values()]

    def each(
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
    pointers = [each.pointer(dialect.memory) for each in signature.operands(program)]
    parameters = ", ".join(
        ["Index worker", *pointers, "Index count", "Words layout", *scalar_parameters(program)]
    )
    add, bit = (
        "{x}_sum[i] = plus({x}_sum[i], results.{x});",
        "bit_at({x}, {at} + i * kept[1 + {i}])",
    )
    helpers = f"""\
struct Sum {{ {real} high; {real} low; }};

{dialect.function} Sum plus(Sum sum, {real} term) {{
  return {{next_high(sum.high, sum.low, term), next_low(sum.high, sum.low, term)}};
}}

{dialect.function} bool bit_at(const {dialect.memory}unsigned char* mask, Index at) {{
  return (mask[at >> 3] >> (at & 7)) & 1u;
}}"""
    load = "const Group<{T}> {x}_row = load_row({x} + {at}, kept[1 + {i}]);"
    body = f"""\
template <typename Words>
{dialect.function} void summing({parameters}) {{
  const Index first = worker * WIDTH;
  if (first >= count) return;
  const Words serial = layout + (1 + ARRAYS);
  const Words kept = serial + layout[0] * (1 + ARRAYS);
  Index steps = 1;
  for (int axis = 0; axis < layout[0]; ++axis) steps *= serial[axis * (1 + ARRAYS)];
  Place place = locate(first, kept);
  if (place.column + WIDTH <= kept[0]) {{
    {each(4, sums="Sum {x}_sum[WIDTH] = {{}};")}
    for (Index step = 0; step < steps; ++step) {{
      const Place shift = locate(step, serial);
      {each(6, array=load, whole="Group<{T}> {x}_row;")}
      #pragma unroll
      for (int i = 0; i < WIDTH; ++i) {{
        const Results results = element({each(0, array="{x}_row.lane[i]", mask=bit)}{passed});
        {each(8, whole="{x}_row.lane[i] = results.{x};", sums=add)}
      }}
      {each(6, whole="store_row({x} + {at}, kept[1 + {i}], {x}_row);")}
    }}
    {each(4, sums="Group<{T}> {x}_row;")}
    #pragma unroll
    for (int i = 0; i < WIDTH; ++i) {{
      {each(6, sums="{x}_row.lane[i] = {total};")}
    }}
    {each(4, sums="store_row({x} + {start}, kept[1 + {i}], {x}_row);")}
    return;
  }}
  // The group runs over the end of a row, so each element is taken as a group of its own.
  #pragma unroll 1
  for (Index own = first; own < first + WIDTH && own < count; ++own) {{
    const int i = 0;
    place = locate(own, kept);
    {each(4, sums="Sum {x}_sum[1] = {{}};")}
    for (Index step = 0; step < steps; ++step) {{
      const Place shift = locate(step, serial);
      const Results results = element({each(0, array="{x}[{at} + i]", mask=bit)}{passed});
      {each(6, whole="{x}[{at}] = results.{x};", sums=add)}
    }}
    {each(4, sums="{x}[{start}] = {total};")}
  }}
}}"""
    printed = [routine_function(r, program.compute, dialect, dialect.function) for r in routines]
    return [*printed, helpers, "\n".join(filter(str.strip, body.splitlines()))]
