"""What a call means, whatever the array library. A front end supplies the few steps that differ."""

from __future__ import annotations

import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nonlin.backends.layout import Ints, broadcast_axes, broadcast_shape
from nonlin.dtypes import FLOAT32, DType, parse_dtype
from nonlin.frontends.quantized import make_table
from nonlin.frontends.task import Task
from nonlin.ir.definition import Definition


class Frontend(ABC):
    """`forward`, `backward` and `quantized` serve the public calls; the rest are their steps."""

    library: str

    def serve(
        self,
        action: str,
        definition: Definition,
        arrays: tuple[Any, ...],
        parameters: tuple[Any, ...],
        **options: Any,
    ) -> Any:
        """Call `forward`, `backward` or `quantized`."""
        return getattr(self, action)(definition, arrays, parameters, **options)

    def recorder(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        """If a value is a symbolic tracer's, what records a `(function, args, kwargs)`."""
        return None

    @abstractmethod
    def as_float(self, name: str, value: Any, like: Any = None) -> Any:
        """A float array, promoted as for `exp`. A number becomes one that goes with `like`."""

    @abstractmethod
    def dtype_of(self, array: Any) -> DType: ...

    @abstractmethod
    def evaluate(self, task: Task, arrays: Sequence[Any], shape: Ints) -> Sequence[Any]:
        """New arrays of `shape` for the task's outputs, which the library can differentiate."""

    def evaluate_summed(self, task: Task, arrays: Sequence[Any], shape: Ints) -> Sequence[Any]:
        """The same for a task with `like`. This is for a library that does the summing itself."""
        shapes = [tuple(arrays[index].shape) for index in task.like]
        terms = self.evaluate(task.terms([each != shape for each in shapes]), arrays, shape)
        return [
            each if own == shape else self.cast(self.sum_to(each, own), dtype)
            for each, own, dtype in zip(terms, shapes, task.output_dtypes, strict=True)
        ]

    def sum_to(self, terms: Any, shape: Ints) -> Any:
        return terms.sum(broadcast_axes(shape, terms.ndim)).reshape(shape)

    @abstractmethod
    def cast(self, array: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any: ...

    @abstractmethod
    def look_up(self, table: np.ndarray, codes: Any, out: Any) -> Any:
        """`table[byte]` for the byte of each int8 or uint8 code, into `out` if that is given."""

    def split(self, packed: Any, axis: int) -> Sequence[Any]:
        """Two halves whose gradients the library joins: adding padded ones would lose a -0."""
        return halves(packed, axis)

    def is_number(self, value: Any) -> bool:
        """Whether it has no dtype of its own, as far as this library is concerned."""
        return isinstance(value, numbers.Number)

    def is_weak(self, array: Any) -> bool:
        """Whether the library lets other operands decide the dtype."""
        return False

    def check_out(self, name: str, out: Any, arrays: Sequence[Any]) -> None:
        """Refuse a destination for any reason but its shape and dtype."""
        raise TypeError(f"{name}: {self.library} arrays are immutable; drop out= and inplace=")

    def evaluate_into(self, task: Task, arrays: Sequence[Any], out: Any, *, inplace: bool) -> None:
        """Write the one output to a destination that has passed `check_out`."""
        raise NotImplementedError

    def evaluate_packed(self, task: Task, packed: Any, axis: int, others: Sequence[Any]) -> Any:
        arrays = [*self.split(packed, axis), *others]
        return self.evaluate(task, arrays, shape_of(task.formula.name, arrays))[0]

    def packed_gradient(self, task: Task, arrays: Sequence[Any], packed: Any, axis: int) -> Any:
        """The task's two outputs, as the halves of one array like `packed`."""
        return self.concatenate(self.evaluate(task, arrays, tuple(arrays[0].shape)), axis)

    def forward(
        self,
        definition: Definition,
        inputs: Sequence[Any],
        parameters: Sequence[Any],
        *,
        out: Any = None,
        inplace: bool = False,
        dim: int | None = None,
        dtype: Any = None,
        where: Any = True,
    ) -> Any:
        """With `dim`, the one input holds the definition's two, as its halves along that axis."""
        name = definition.name
        if where is not True:
            raise TypeError(f"{name}: where= is for NumPy arrays; use {self.library}'s own where")
        out = destination(name, inputs[0], out, inplace)
        task, arrays = self.prepare(definition, inputs, parameters)
        task = self.giving(task, dtype)
        if dim is not None:
            axis = packed_axis(name, arrays[0], dim)
            if inplace:
                raise ValueError(f"{name}: a packed input is twice the result's size; drop inplace")
            if out is None:
                return self.evaluate_packed(task, arrays[0], axis, arrays[1:])
            arrays[:1] = halves(arrays[0], axis)
        shape = shape_of(name, arrays)
        if out is None:
            return self.evaluate(task, arrays, shape)[0]
        self.require_destination(name, out, arrays, shape, task.output_dtypes[0].name)
        self.evaluate_into(task, arrays, out, inplace=inplace)
        return out

    def backward(
        self,
        definition: Definition,
        given: Sequence[Any],
        parameters: Sequence[Any],
        *,
        dim: int | None = None,
        dtype: Any = None,
    ) -> Any:
        """`given` is the incoming gradient, then the inputs."""
        name = definition.name
        task, arrays = self.prepare(definition, given[1:], parameters, given[0])
        incoming, packed = self.as_float(name, given[0], arrays[0]), arrays[0]
        if dim is not None:
            dim = packed_axis(name, packed, dim)
            arrays[:1] = halves(packed, dim)
        shape = shape_of(name, arrays)
        if broadcast_shape(name, [shape, incoming.shape]) != shape:
            raise ValueError(
                f"{name}: the incoming gradient has shape {tuple(incoming.shape)}, "
                f"but the result has {shape}"
            )
        task = self.giving(task, dtype).gradient(
            tuple(range(len(arrays))), [*map(self.dtype_of, arrays)]
        )
        if dim is not None:
            task = task.derive(task.formula, task.output_dtypes)
            return self.packed_gradient(task, [*arrays, incoming], packed, dim)
        if not task.like:
            return self.evaluate(task, [*arrays, incoming], shape)[0]
        return tuple(self.evaluate_summed(task, [*arrays, incoming], shape))

    def quantized(
        self,
        definition: Definition,
        inputs: Sequence[Any],
        parameters: Sequence[Any],
        *,
        out: Any = None,
        inplace: bool = False,
        **scales: Any,
    ) -> Any:
        name, (codes,) = definition.name, inputs
        table = make_table(definition, parameters, dtype_name(codes), **scales)
        out = destination(name, codes, out, inplace)
        if out is not None:
            self.require_destination(name, out, [codes], tuple(codes.shape), dtype_name(codes))
        return self.look_up(table.entries, codes, out)

    def prepare(
        self, definition: Definition, inputs: Sequence[Any], parameters: Sequence[Any], *more: Any
    ) -> tuple[Task, list[Any]]:
        """The task, and its arrays: the inputs, then the parameters that were given as arrays."""
        name = definition.name
        formula, learned, scalars = definition.bind(parameters)
        is_number = self.is_number
        like = next((each for each in (*inputs, *learned, *more) if not is_number(each)), None)
        like = like if like is None else self.as_float(name, like)
        arrays = [
            self.as_float(name, each, like if is_number(each) else None)
            for each in (*inputs, *learned)
        ]
        given = [each for each, raw in zip(arrays, inputs, strict=False) if not is_number(raw)]
        deciding = [each for each in given if not self.is_weak(each)] or given or arrays[:1]
        dtypes = {self.dtype_of(each) for each in deciding}
        dtype = max(dtypes, key=lambda each: each.bits)
        if len(dtypes) > 1 and dtype.bits == 16:
            dtype = FLOAT32
        return Task(formula, scalars, dtype, (dtype,)), arrays

    def giving(self, task: Task, dtype: Any) -> Task:
        return task if dtype is None else task.giving(parse_dtype(dtype))

    def direct_task(self, definition: Definition, values: Sequence[Any]) -> Task | None:
        """The task for a call's inputs, parameters and any dtype, if its arrays do as they are."""
        count, end = len(definition.inputs), len(definition.inputs) + len(definition.parameters)
        values, dtype = values[:end], values[end] if len(values) > end else None
        if any(np.isscalar(each) or each is None for each in values[:count]):
            return None
        task, arrays = self.prepare(definition, values[:count], values[count:])
        given = [each for each in values if hasattr(each, "dtype") and not np.isscalar(each)]
        is_same = len(given) == len(arrays) and all(map(operator.is_, given, arrays))
        return self.giving(task, dtype) if is_same else None

    def require_destination(
        self, name: str, out: Any, arrays: Sequence[Any], shape: Ints, dtype: str
    ) -> None:
        if not hasattr(out, "shape"):
            raise TypeError(f"{name}: the destination must be an array, not {type(out).__name__}")
        if tuple(out.shape) != shape:
            raise ValueError(
                f"{name}: the destination has shape {tuple(out.shape)}, but the result has {shape}"
            )
        if dtype_name(out) != dtype:
            raise TypeError(
                f"{name}: the destination has dtype {dtype_name(out)}, but the result has {dtype}"
            )
        self.check_out(name, out, arrays)


def dtype_name(array: Any) -> str:
    dtype = getattr(array, "dtype", type(array).__name__)
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


def shape_of(name: str, arrays: Sequence[Any]) -> Ints:
    return broadcast_shape(name, [each.shape for each in arrays])


def destination(name: str, first_input: Any, out: Any, inplace: bool) -> Any:
    if not isinstance(inplace, int | np.bool_):
        raise TypeError(f"{name}: inplace must be True or False, not {type(inplace).__name__}")
    if inplace and out is not None:
        raise ValueError(f"{name}: give out or inplace=True, not both")
    return first_input if inplace else out


def packed_axis(name: str, packed: Any, dim: int) -> int:
    if not -packed.ndim <= operator.index(dim) < packed.ndim:
        raise ValueError(f"{name}: dim {dim} is out of range for shape {tuple(packed.shape)}")
    if packed.shape[dim] % 2:
        raise ValueError(f"{name}: cannot halve dim {dim}, of odd size {packed.shape[dim]}")
    axis: int = dim % packed.ndim
    return axis


def halves(packed: Any, axis: int) -> list[Any]:
    middle, before = packed.shape[axis] // 2, (slice(None),) * axis
    return [packed[(*before, slice(None, middle))], packed[(*before, slice(middle, None))]]
