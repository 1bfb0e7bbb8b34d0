"""`torch.ops.nonlin.evaluate`: a kernel that dispatch modes and compilers can see and record.

It holds its formula as text, so a graph needs nothing of the activation or process that made it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.dtypes import PRECISIONS
from nonlin.frontends.task import Task, task_of
from nonlin.frontends.torch import fallback, kernels, memory
from nonlin.ir.text import from_text, to_text


def call(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.nonlin.evaluate.default(list(tensors), *describe(task))
    return outputs


def describe(task: Task) -> tuple[str, list[float], str]:
    """The operator's arguments after its tensors."""
    dtypes = " ".join(dtype.name for dtype in (task.dtype, *task.output_dtypes))
    return to_text(task.formula), list(task.scalars), f"{dtypes};{' '.join(map(str, task.like))}"


def parse_task(text: str, scalars: Sequence[float], outputs: str) -> Task:
    names, like = map(str.split, outputs.split(";"))
    dtypes = tuple([PRECISIONS[name] for name in names])
    return task_of(from_text(text), tuple(scalars), dtypes[0], dtypes[1:], tuple(map(int, like)))


def _run(tensors: list[Tensor], text: str, scalars: list[float], outputs: str) -> list[Tensor]:
    """A stored graph may be run on a device that has no kernels."""
    evaluate = kernels.run if kernels.can_read(tensors) else fallback.evaluate
    return list(evaluate(parse_task(text, scalars, outputs), tensors))


LIBRARY = torch.library.Library("nonlin", "DEF")
LIBRARY.define(
    "evaluate(Tensor[] tensors, str formula, float[] scalars, str outputs) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("evaluate", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "nonlin::evaluate", lambda t, *task: memory.empty_outputs(parse_task(*task), t), lib=LIBRARY
)
