"""Classes whose instances can be given a native function to be called by (PEP 590).

CPython calls an instance's `vectorcall` pointer if that is set, and else `__call__`. A native base
class with a `tp_call` slot would not do: a subclass inherits that only if it has no `__call__` in
Python, and Dynamo traces no other kind.
"""

import ctypes
from ctypes import c_char_p, c_int, c_ssize_t, c_void_p, py_object
from typing import TypeVar

T = TypeVar("T")

# CPython's own names, from its stable ABI.
_Py_tp_members, _Py_TPFLAGS_BASETYPE, _Py_TPFLAGS_HAVE_VECTORCALL = 72, 1 << 10, 1 << 11
_Py_T_ULONGLONG, _Py_T_PYSSIZET, _Py_READONLY = 18, 19, 1
_MEMBER_NAMES = b"_vectorcall", b"__vectorcalloffset__"  # CPython borrows these for ever


def _struct(**fields: type) -> type[ctypes.Structure]:
    return type("struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Member = _struct(name=c_char_p, type=c_int, offset=c_ssize_t, flags=c_int, doc=c_char_p)
_Slot = _struct(slot=c_int, value=c_void_p)
_Spec = _struct(name=c_char_p, basicsize=c_int, itemsize=c_int, flags=c_int, slots=c_void_p)
_from_spec = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)(
    ("PyType_FromSpecWithBases", ctypes.pythonapi)
)


def with_vectorcall(base: type[T]) -> type[T]:
    """A subclass with one more field, `_vectorcall`: the address of the function, or 0."""
    offset = base.__basicsize__
    members = (_Member * 3)(
        _Member(_MEMBER_NAMES[0], _Py_T_ULONGLONG, offset),
        _Member(_MEMBER_NAMES[1], _Py_T_PYSSIZET, offset, _Py_READONLY),
    )
    slots = (_Slot * 2)(_Slot(_Py_tp_members, ctypes.addressof(members)))
    name = f"{base.__module__}.{base.__name__}".encode()
    flags = _Py_TPFLAGS_BASETYPE | _Py_TPFLAGS_HAVE_VECTORCALL
    spec = _Spec(name, offset + 8, 0, flags, ctypes.addressof(slots))
    made: type[T] = _from_spec(ctypes.byref(spec), base)
    return made
