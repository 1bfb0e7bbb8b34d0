"""The native dispatcher, which takes a call from its arrays to a launch.

`dispatcher(owner, out, inplace, *values)` reads the arrays among the values, and makes a cache key
of their dtypes and devices and the other values. With the plan that `owner.plans` has for that key,
it allocates the outputs, arranges the loops and launches. It decides nothing itself: for a call
that is unusual in any way it gives None, having written nothing.

`out` is None, a caller's destination, or a tuple of outputs that need no checking.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir

from nonlin.backends.loops import (
    LoopsField,
    ViewField,
    define_arrange,
    define_fits,
    new_loops,
)
from nonlin.backends.protocol import Launch
from nonlin.dtypes import DType
from nonlin.frontends.fastpath.overlap import define_is_safe
from nonlin.frontends.task import Task
from nonlin.ir.definition import Definition
from nonlin.native.builder import Function, Word
from nonlin.native.cpython import OBJECT_HEAD, Python, builtin, forever
from nonlin.native.jit import compile_for_the_process, for_the_process
from nonlin.utils.caching import remember

A = TypeVar("A")
Dispatcher: TypeAlias = Callable[..., Sequence[A] | None]

# What a value after the first may be, if not an array. These hash by value, and cannot change.
NUMBERS = (float, int, str, bool, type(None), np.float64)
# The types of more such values, like dtypes, which are looked for only after arrays.
CONSTANTS: set[type] = {type}


class Depth(IntEnum):
    """The amount that a reader is to find out about an array."""

    LAYOUT = 0  # where the elements lie
    MEMORY = 1  # also whether its values are just what lies there
    GRADIENT = 2  # also whether a gradient is wanted


class Reader(NamedTuple):
    """A library's native functions. Each may leave an exception set, and then gives 0."""

    # read(object, view, depth) fills in the view, and gives 0 if the memory may not be used.
    # Otherwise it gives an odd number that tells apart all that a plan depends on.
    read: int
    view_words: int
    # empty_like(array, its view, whether a mask for it is wanted instead) gives a new reference.
    empty_like: int
    is_unobserved: int = 0  # is_unobserved() says whether memory may be used at this moment


class KernelPlan(NamedTuple):
    """A launch for arrays of certain dtypes and one device, whatever their sizes and layouts."""

    words: bytes
    launch: Launch
    allocate: Callable[..., tuple[object, ...]] | None  # gives the outputs for any inputs

    @classmethod
    def of(
        cls,
        launch: Launch,
        inputs: Sequence[DType],
        outputs: Sequence[DType],
        allocate: Callable[..., tuple[object, ...]] | None = None,
        model: int = -1,
    ) -> KernelPlan:
        """Make a plan. Where input `model` has the full shape, every output is `empty_like` it."""
        words = [len(outputs), model, *(dtype.size for dtype in (*inputs, *outputs))]
        return cls(struct.pack(f"{len(words)}q", *words), launch, allocate)


# Otherwise a plan is a function of `(out, *arrays)`, which gives the outputs or None to decline.
Plan: TypeAlias = KernelPlan | Callable[..., Sequence[A] | None]


_OUTPUTS, _MODEL, _SIZES = range(3)  # of a plan's words
_READ, _VIEW_WORDS, _EMPTY_LIKE, _IS_UNOBSERVED, _DEPTH, _IS_PUBLIC = range(6)  # a dispatcher's


def make_dispatcher(
    reader: Reader,
    build_plan: Callable[..., Plan[A] | None] = lambda *call: None,
    *,
    depth: Depth = Depth.MEMORY,
    claim: Callable[[A], bool] | None = None,
    may_cache: Callable[[], bool] = lambda: True,
    is_public: bool = False,
) -> Dispatcher[A]:
    """Make a dispatcher. It gives a tuple of outputs, or if it is public, the first of them.

    `build_plan` gets the call's own arguments at a cache miss, and may give None to decline them.
    An owner may also be a `KernelPlan` itself. `claim(out)` is told before a caller's destination
    is written, and may refuse.
    """

    def on_miss(key: Hashable, owner: Definition | Task, *call: object) -> object:
        plan = build_plan(owner, *call)
        return remember(owner.plans, key, plan) if may_cache() else plan

    words = struct.pack("6q", *reader, depth, is_public)
    return builtin(_address(), (words, on_miss, claim))


@for_the_process
def _address() -> int:
    module = ir.Module("dispatcher")
    fits = define_fits(module)
    run = _define_run(module, fits, define_arrange(module), define_is_safe(module))
    _define_enter(module, _define_find_plan(module), _define_serve(module, fits, run))
    return compile_for_the_process(module, "enter")[0]


def _decline(py: Python) -> None:
    """Leave with None, or with the exception if one is set."""
    py.f.leave_if(py.PyErr_Occurred())
    py.give(id(None))


def _settings(py: Python, own: Word) -> Word:
    return py.data(py.item(own, 0))


def _define_enter(module: ir.Module, find_plan: Function, serve: Function) -> None:
    f = Function(module, "enter", 3)
    py, (own, args, given) = Python(f), f.args
    settings, values, total = _settings(py, own), args.slot(3), given - 3
    out, inplace = f.variable(args[1]), args[2]
    with f.when(inplace.differs(id(False))):
        with f.when(inplace.differs(id(True)) | out.differs(id(None))):
            _decline(py)
        out.set(values[0])
    with f.when(settings[_IS_UNOBSERVED]), f.when(f.call(settings[_IS_UNOBSERVED]).equals(0)):
        _decline(py)

    # A slot before the arrays is for the destination.
    arrays, views, count = f.stack(total + 1).slot(1), f.stack(total), f.variable(0)
    # The key is two words for each value and one for the destination, beside some `others`.
    key_words, others, other_count = f.stack(total * 2 + 1).slot(1), f.stack(total), f.variable(0)
    with f.count(0, total) as index:
        value, pair = values[index], key_words.slot(index * 2)
        is_number = f.variable(py.has_type(value, *NUMBERS) & (index > 0))
        pair[1] = 0
        with f.when(is_number.equals(0)):
            view = views[count] = f.stack(settings[_VIEW_WORDS])
            pair[0], arrays[count] = f.call(settings[_READ], value, view, settings[_DEPTH]), value
            count.set(count + pair[0].differs(0))
            with f.when(pair[0].equals(0)):
                f.leave_if(py.PyErr_Occurred())
                is_constant = py.PySet_Contains(forever(CONSTANTS), py.type_of(value)) & 1
                py.give_if(is_constant.equals(0) | index.equals(0), id(None))
                is_number.set(1)
        with f.when(is_number):
            pair[0] = py.type_of(value)
            with f.when(py.has_type(value, float)):
                pair[1] = value[OBJECT_HEAD]
            with f.when(py.has_type(value, float).equals(0)):
                others[other_count] = value
                other_count.set(other_count + 1)
    key_words[-1], arrays[-1] = inplace.equals(id(True)), out
    is_given = out.differs(id(None)) & py.has_type(out, tuple).equals(0)
    with f.when(is_given & inplace.equals(id(False))):
        view = f.stack(settings[_VIEW_WORDS])
        key_words[-1] = f.call(settings[_READ], out, view, settings[_DEPTH]) << 1
        with f.when(key_words[-1].equals(0)):
            _decline(py)
    with f.when(settings[_IS_PUBLIC] & py.has_type(out, tuple)):
        _decline(py)

    with f.when(py.has_type(args[0], KernelPlan)):
        f.leave(f.call(serve, own, args[0], out, arrays, views, count))
    plan = f.call(find_plan, own, args, given, key_words.slot(-1), others, other_count)
    f.leave_if(plan.equals(0) | plan.equals(id(None)), plan)
    result = f.variable(0)
    with f.when(py.has_type(plan, KernelPlan)):
        result.set(f.call(serve, own, plan, out, arrays, views, count))
    with f.when(py.has_type(plan, KernelPlan).equals(0)):
        result.set(py.PyObject_Vectorcall(plan, arrays.slot(-1), count + 1, 0))
    py.release(plan)
    f.leave_if(result.equals(0) | result.equals(id(None)) | settings[_IS_PUBLIC].equals(0), result)
    first = py.PySequence_GetItem(result, 0)
    py.release(result)
    f.leave(first)


def _define_find_plan(module: ir.Module) -> Function:
    """A new reference to the plan for a cache key, which is built at a miss."""
    f = Function(module, "find_plan", 6)
    py, (own, args, given, key_words, others, count) = Python(f), f.args
    key = f.variable(py.PyBytes_FromStringAndSize(key_words, given * 16 - 40))
    f.leave_if(key.equals(0))
    with f.when(count):
        whole = py.PyTuple_New(count + 1)
        f.leave_if(whole.equals(0))
        py.PyTuple_SetItem(whole, count, key)
        with f.count(0, count) as index:
            py.Py_IncRef(others[index])
            py.PyTuple_SetItem(whole, index, others[index])
        key.set(whole)
    plans = py.PyObject_GetAttr(args[0], forever("plans"))
    with f.when(plans.equals(0)):
        py.release(key)
        f.leave()
    plan = f.variable(py.look_up(plans, key))
    py.release(plans)
    with f.when(plan.equals(0)):
        asked = f.stack(given + 1)
        asked[0] = key
        with f.count(0, given) as index:
            asked[index + 1] = args[index]
        plan.set(py.PyObject_Vectorcall(py.item(own, 1), asked, given + 1, 0))
    py.release(key)
    f.leave(plan)
    return f


def _define_serve(module: ir.Module, fits: Function, run: Function) -> Function:
    """Find the outputs, run the plan, and give a new tuple of them."""
    f = Function(module, "serve", 6)
    py, (own, plan, out, arrays, views, count) = Python(f), f.args
    settings, words = _settings(py, own), _settings(py, plan)
    made, sizes = words[_OUTPUTS], words.slot(count + _SIZES)
    model, outputs = words[_MODEL], f.stack(made)
    is_given = out.differs(id(None)) & py.has_type(out, tuple).equals(0)
    is_simple = f.variable(out.equals(id(None)) & (model >= 0))
    with f.when(is_simple):
        with f.count(model + 1, count) as index:
            is_simple.set(is_simple & f.call(fits, views[index], views[model]))

    def release(held: Word) -> None:
        with f.count(0, held) as index:
            py.release(outputs[index])

    with f.when(is_simple), f.count(0, made) as index:
        is_mask = sizes[index].equals(0)
        outputs[index] = f.call(settings[_EMPTY_LIKE], arrays[model], views[model], is_mask)
        with f.when(outputs[index].equals(0)):
            release(index)
            f.leave()
    with f.when(is_given):
        py.Py_IncRef(out)
        outputs[0] = out
    with f.when((is_simple | is_given).equals(0)):
        py.Py_IncRef(out)
        whole = f.variable(out)
        with f.when(out.equals(id(None))):
            py.release(out)
            whole.set(py.PyObject_Vectorcall(py.item(plan, 2), arrays, count, 0))
            f.leave_if(whole.equals(0))
        with f.count(0, made) as index:
            outputs[index] = py.item(whole, index)
            py.Py_IncRef(outputs[index])
        py.release(whole)

    with f.when(f.call(run, own, plan, arrays, views, count, outputs, is_given).equals(0)):
        release(made)
        _decline(py)
    result = py.PyTuple_New(made)
    f.leave_if(result.equals(0))
    with f.count(0, made) as index:
        py.PyTuple_SetItem(result, index, outputs[index])
    f.leave(result)
    return f


def _define_run(
    module: ir.Module, fits: Function, arrange: Function, is_safe: Function
) -> Function:
    """Arrange the loops and launch. It gives whether it did."""
    f = Function(module, "run", 7)
    py, (own, plan, arrays, known, inputs, outputs, is_given) = Python(f), f.args
    settings, words = _settings(py, own), _settings(py, plan)
    sizes, total = words.slot(_SIZES), inputs + words[_OUTPUTS]
    operands, views = f.stack(total + 1).slot(1), f.stack(total)
    with f.count(0, inputs) as index:
        operands[index], views[index] = arrays[index], known[index]
    with f.count(inputs, total) as index:
        output = operands[index] = outputs[index - inputs]
        view = views[index] = f.stack(settings[_VIEW_WORDS])
        f.leave_if(f.call(settings[_READ], output, view, Depth.LAYOUT).equals(0))
    lead = views[inputs]
    with f.count(0, total) as index, f.when(sizes[index]):
        f.leave_if(f.call(fits, views[index], lead).equals(0))
    loops = new_loops(f, total, lead[ViewField.RANK])
    f.call(arrange, loops, views, sizes, lead)

    with f.when(is_given):
        f.leave_if(f.call(fits, lead, views[0]).equals(0) | f.call(is_safe, loops).equals(0))
        claim = py.item(own, 2)
        with f.when(claim.differs(id(None))):
            answer = py.call(claim, operands[inputs])
            py.release(answer)
            f.leave_if(answer.differs(id(True)))
    f.leave_if(loops[LoopsField.COUNT].equals(0), 1)
    address = operands[-1] = py.PyLong_FromVoidPtr(loops)
    f.leave_if(address.equals(0))
    done = py.PyObject_Vectorcall(py.item(plan, 1), operands.slot(-1), total + 1, 0)
    py.release(address)
    py.release(done)
    f.leave(done.differs(0))
    return f
