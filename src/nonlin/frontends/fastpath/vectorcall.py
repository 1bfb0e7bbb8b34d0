"""Native code in front of an activation's `__call__`, whose frame would cost a fifth of a call.

CPython calls an object through its class's `tp_call` slot. Ours binds the arguments and tries the
entry for the first one's type. Whatever that declines goes to `__call__`, which is also all that
`inspect` and compilers that read Python ever see.

The slot is written in place. A native base class from `PyType_FromSpec` will not do: a subclass
inherits its slot only if it has no `__call__` in Python, and Dynamo traces no other kind.
"""

from __future__ import annotations

import ctypes
import inspect
import struct
from collections.abc import Mapping
from typing import Any

from llvmlite import ir

from nonlin.frontends.fastpath.dispatcher import Entry
from nonlin.frontends.private_api import PrivateApi
from nonlin.ir.definition import Definition
from nonlin.native.builder import Function
from nonlin.native.cpython import OBJECT_HEAD, Python, forever, type_slot
from nonlin.native.jit import Code, for_the_process
from nonlin.utils.locks import fork_safe_lock

PRIVATE_API = PrivateApi("Python")

_TP_CALL, _TP_CALL_WORD = 50, OBJECT_HEAD + 14
# A binding's words: these five, the place of each positional parameter, then each place's default.
_ORIGINAL, _POSITIONAL, _PASSED, _TAKEN, _PLACES, _HEAD = range(6)

# Native code borrows these entries, so none is ever replaced or removed.
_entries: dict[type, Entry] = {}
_lock = fork_safe_lock()


def open_short_path(definition: Definition, entries: Mapping[type, Entry]) -> None:
    """From now on, calls whose first argument has one of these types try its entry first."""
    for array_type, entry in entries.items():
        _entries.setdefault(array_type, entry)
    kind = type(definition.caller)
    if "_binding" in vars(kind):
        return
    ours, original = _native(), type_slot(kind, _TP_CALL)
    binding = _binding(definition, original)
    slot = ctypes.c_size_t.from_address(id(kind) + 8 * _TP_CALL_WORD)
    with _lock:
        if "_binding" in vars(kind):  # another thread was quicker
            return
        if slot.value == original:
            kind._binding = binding
            slot.value = ours
            return
    PRIVATE_API.lacks("tp_call at its usual place", "calls take some microseconds longer")


def _binding(definition: Definition, original: int) -> tuple[Any, ...]:
    """The places are an entry's arguments, its optional dtype, and options that must be unused."""
    parameters = inspect.signature(definition.caller).parameters
    own = [each.name for each in (*definition.inputs, *definition.parameters)]
    passed = ["", "out", "inplace", next(iter(parameters)), *own[1:]]
    taken = passed + ["dtype"] * ("dtype" not in passed)
    names = [*taken, *(name for name in parameters if name not in taken)]
    defaults = [definition, *(parameters[name].default for name in names[1:])]
    positional = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
    words = [original, len(positional), len(passed), len(taken), len(names)]
    words += map(names.index, positional)
    words += [0 if each is inspect.Parameter.empty else id(each) for each in defaults]
    # For each keyword: its place, and the most positional arguments that it can follow.
    keywords = {
        name: struct.pack("2q", names.index(name), [*positional, name].index(name))
        for name in parameters
    }
    return struct.pack(f"{len(words)}Q", *words), keywords, defaults


@for_the_process
def _native() -> int:
    module = ir.Module("call_slot")
    attempt = _define_attempt(module)
    f = Function(module, "call", 3)
    py, (caller, args, keywords) = Python(f), f.args
    binding = py.PyObject_GetAttr(py.type_of(caller), forever("_binding"))
    f.leave_if(binding.equals(0))
    original = py.data(py.item(binding, 0))[_ORIGINAL]
    result = f.call(attempt, binding, args, keywords)
    py.release(binding)
    f.leave_if(result.differs(id(None)), result)
    py.release(result)
    f.leave(f.call(original, caller, args, keywords))
    code = Code(str(module), "call")
    forever(code)
    return code.addresses[0]


def _define_attempt(module: ir.Module) -> Function:
    f = Function(module, "attempt", 3)
    py, (binding, args, keywords) = Python(f), f.args
    words, given = py.data(py.item(binding, 0)), py.size(args)
    defaults, bound = words.slot(words[_POSITIONAL] + _HEAD), f.stack(words[_PLACES])
    py.give_if(given > words[_POSITIONAL], id(None))
    with f.count(0, words[_PLACES]) as place:
        bound[place] = defaults[place]
    with f.count(0, given) as index:
        bound[words[index + _HEAD]] = py.item(args, index)
    with f.when(keywords):
        at = f.stack(3)
        at[0] = 0
        with f.repeat(lambda: py.PyDict_Next(keywords, at, at.slot(1), at.slot(2)) & 1):
            known = py.PyDict_GetItem(py.item(binding, 1), at[1])
            py.give_if(known.equals(0), id(None))
            py.give_if(given > py.data(known)[1], id(None))
            bound[py.data(known)[0]] = at[2]
    with f.count(0, words[_PLACES]) as place:
        is_unusual = (place >= words[_TAKEN]) & bound[place].differs(defaults[place])
        py.give_if(bound[place].equals(0) | is_unusual, id(None))
    entry = py.PyDict_GetItem(forever(_entries), py.type_of(bound[3]))
    py.give_if(entry.equals(0), id(None))
    last = words[_TAKEN] - 1
    count = f.choose(bound[last].equals(defaults[last]), words[_PASSED], words[_TAKEN])
    f.leave(py.PyObject_Vectorcall(entry, bound, count, 0))
    return f
