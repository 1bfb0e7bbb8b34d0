"""The native function that an activation is called by. A Python frame would cost a fifth of a call.

It binds the arguments, and tries the dispatcher for the first one's type. Whatever that declines
goes to `__call__`, which is also all that `inspect` and Dynamo ever see.
"""

import inspect
import struct
from collections.abc import Mapping

from llvmlite import ir

from nonlin.frontends.fastpath.dispatcher import Dispatcher
from nonlin.ir.definition import Definition
from nonlin.native.builder import Function
from nonlin.native.cpython import Python, forever
from nonlin.native.jit import compile_for_the_process, for_the_process

# A binding's words: these four, the place of each positional parameter, then each place's default.
_POSITIONAL, _PASSED, _TAKEN, _PLACES, _HEAD = range(5)

# Native code borrows these, so none is ever replaced or removed.
_dispatchers: dict[type, Dispatcher[object]] = {}


def enable_fast_path(
    definition: Definition, dispatchers: Mapping[type, Dispatcher[object]]
) -> None:
    """From now on, a call whose first argument has one of these types tries its dispatcher."""
    for array_type, dispatcher in dispatchers.items():
        _dispatchers.setdefault(array_type, dispatcher)
    if definition.caller and not definition.caller._vectorcall:
        vars(definition.caller).setdefault("_binding", _binding(definition))
        definition.caller._vectorcall = _native()


def _binding(definition: Definition) -> tuple[bytes, dict[str, bytes], list[object]]:
    """Map the signature to places: a dispatcher's arguments, any dtype, and other options."""
    parameters = inspect.signature(definition.caller.__call__).parameters
    own = [param.name for param in (*definition.inputs, *definition.parameters)]
    passed = ["", "out", "inplace", next(iter(parameters)), *own[1:]]
    taken = passed if "dtype" in passed else [*passed, "dtype"]
    names = [*taken, *(name for name in parameters if name not in taken)]
    defaults = [definition, *(parameters[name].default for name in names[1:])]
    positional = [name for name, arg in parameters.items() if arg.kind is not arg.KEYWORD_ONLY]
    words = [len(positional), len(passed), len(taken), len(names)]
    words += map(names.index, positional)
    words += [0 if default is inspect.Parameter.empty else id(default) for default in defaults]
    # For each keyword: its place, and the most positional arguments that it can follow.
    keywords = {
        name: struct.pack("2q", names.index(name), [*positional, name].index(name))
        for name in parameters
    }
    return struct.pack(f"{len(words)}Q", *words), keywords, defaults


@for_the_process
def _native() -> int:
    module = ir.Module("vectorcall")
    attempt = _define_attempt(module)
    f = Function(module, "call", 4)
    py, (caller, args, count_and_flag, keywords) = Python(f), f.args
    given = count_and_flag << 1 >> 1
    binding = py.PyObject_GetAttr(caller, forever("_binding"))
    f.leave_if(binding.equals(0))
    result = f.call(attempt, binding, args, given, keywords)
    py.release(binding)
    f.leave_if(result.differs(id(None)), result)
    py.release(result)
    method = py.PyObject_GetAttr(caller, forever("__call__"))
    f.leave_if(method.equals(0))
    result = py.PyObject_Vectorcall(method, args, given, keywords)
    py.release(method)
    f.leave(result)
    return compile_for_the_process(module, "call")[0]


def _define_attempt(module: ir.Module) -> Function:
    f = Function(module, "attempt", 4)
    py, (binding, args, given, keywords) = Python(f), f.args
    words = py.data(py.item(binding, 0))
    defaults, bound = words.slot(words[_POSITIONAL] + _HEAD), f.stack(words[_PLACES])
    py.give_if(given > words[_POSITIONAL], id(None))
    with f.count(0, words[_PLACES]) as place:
        bound[place] = defaults[place]
    with f.count(0, given) as index:
        bound[words[index + _HEAD]] = args[index]
    with f.when(keywords), f.count(0, py.size(keywords)) as index:
        known = py.PyDict_GetItem(py.item(binding, 1), py.item(keywords, index))
        py.give_if(known.equals(0), id(None))
        py.give_if(given > py.data(known)[1], id(None))
        bound[py.data(known)[0]] = args[given + index]
    with f.count(0, words[_PLACES]) as place:
        is_unusual = (place >= words[_TAKEN]) & bound[place].differs(defaults[place])
        py.give_if(bound[place].equals(0) | is_unusual, id(None))
    dispatcher = py.PyDict_GetItem(forever(_dispatchers), py.type_of(bound[3]))
    py.give_if(dispatcher.equals(0), id(None))
    last = words[_TAKEN] - 1
    count = f.choose(bound[last].equals(defaults[last]), words[_PASSED], words[_TAKEN])
    f.leave(py.PyObject_Vectorcall(dispatcher, bound, count, 0))
    return f
