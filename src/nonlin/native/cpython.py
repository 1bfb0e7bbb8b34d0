"""CPython's C API from native code, and native code as a function of CPython.

A ctypes call costs as much as all of a small PyTorch call. A builtin costs next to nothing.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir

from nonlin.native.builder import Function, Number, Word

OBJECT_HEAD = object.__basicsize__ // 8  # the words before an object's own fields
_METH_FASTCALL = 0x80


def c_api(name: str) -> int:
    """The address of a function of CPython. Its thread and lock functions need no GIL."""
    return address_of(getattr(ctypes.pythonapi, name))


def address_of(function: object) -> int:
    """Where a function that ctypes knows lies."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def forever(value: object) -> int:
    """The address of an object, which from now on outlives even the modules at exit."""
    value = sys.intern(value) if isinstance(value, str) else value
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


class Python:
    """A writer of C API calls, in a function that holds the GIL: `py.PyTuple_New(2)`."""

    def __init__(self, f: Function) -> None:
        self.f = f

    def __getattr__(self, name: str) -> Callable[..., Word]:
        return partial(self.f.call, c_api(name))

    def type_of(self, value: Word) -> Word:
        return value[OBJECT_HEAD - 1]

    def size(self, value: Word) -> Word:
        return value[OBJECT_HEAD]

    def item(self, value: Word, index: Number) -> Word:
        """A borrowed item of a tuple."""
        return (value + tuple.__basicsize__)[index]

    def data(self, value: Word) -> Word:
        """The address of the bytes in a `bytes`."""
        return value + (bytes.__basicsize__ - 1)

    def release(self, value: Number) -> None:
        """Drop a reference, which may be 0."""
        self.Py_DecRef(value)

    def has_type(self, value: Word, *kinds: type) -> Word:
        """Whether its exact type is one of these."""
        found, own = self.f.constant(0), self.type_of(value)
        for kind in kinds:
            found |= own.equals(forever(kind))
        return found

    def call(self, function: Number, *args: Number) -> Word:
        """A new reference to what a Python callable returns, or 0 if it raised."""
        vector = self.f.stack(len(args)) if args else self.f.constant(0)
        for index, arg in enumerate(args):
            vector[index] = arg
        return self.PyObject_Vectorcall(function, vector, len(args), 0)

    def look_up(self, mapping: Word, key: Word) -> Word:
        """A new reference to a dict's value, or 0."""
        if hasattr(ctypes.pythonapi, "PyDict_GetItemRef"):  # safe even without a GIL
            found = self.f.stack(1)
            self.PyDict_GetItemRef(mapping, key, found)
            return found[0]
        value = self.PyDict_GetItem(mapping, key)
        self.Py_IncRef(value)
        return value

    def is_true(self, result: Word) -> Word:
        """Use up a new reference to a bool or a small int. An exception, left set, counts as 1."""
        self.release(result)
        return result.differs(id(False)) & result.differs(id(0))

    def as_word(self, result: Word) -> Word:
        """Use up a new reference to an int. If there is none, leave with its exception."""
        self.f.leave_if(result.equals(0))
        number = self.PyLong_AsVoidPtr(result)
        self.release(result)
        return number

    def give(self, value: Number) -> None:
        """Leave with a new reference."""
        self.Py_IncRef(value)
        self.f.leave(value)

    def give_if(self, condition: Word, value: Number) -> None:
        with self.f.when(condition):
            self.give(value)

    def fail(self, kind: type[Exception], message: str) -> None:
        self.PyErr_SetObject(forever(kind), forever(message))
        self.f.leave()


def type_slot(kind: type, number: int) -> int:
    """The function that a class has for one of CPython's numbered slots."""
    get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    return int(get(c_api("PyType_GetSlot"))(kind, number))


def capsule_pointer(capsule: object, name: bytes | None) -> Sequence[int]:
    """The words that a capsule points to."""
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    words: Sequence[int] = get(c_api("PyCapsule_GetPointer"))(capsule, name)
    return words


def define_question(module: ir.Module, name: str, answer: Callable[[Function, Word], Word]) -> None:
    """Define the code of a builtin that gives a bool, from the address of its arguments."""
    f = Function(module, name, 3)
    found = answer(f, f.args[1])
    f.leave_if(Python(f).PyErr_Occurred())
    Python(f).give(f.choose(found, id(True), id(False)))


def builtin(address: int, own: object) -> Callable[..., Any]:
    """A Python function that runs `code(own, arguments, their count)`, and keeps `own` alive."""
    made: Callable[..., Any] = _new_builtin(_method(address), own, None)
    return made


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(c_api("PyCFunction_NewEx"))


@cache
def _method(address: int) -> object:
    name = ctypes.create_string_buffer(b"native")
    method = (ctypes.c_size_t * 4)(ctypes.addressof(name), address, _METH_FASTCALL, 0)
    forever((name, method))
    return method
