"""Structured control flow over llvmlite's builder, with every value a 64-bit word."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from llvmlite import ir

WORD = ir.IntType(64)
Number: TypeAlias = "Word | int"


def _arithmetic(method: str) -> Callable[[Word, Number], Word]:
    def apply(self: Word, other: Number) -> Word:
        return Word(self.f, getattr(self.f.builder, method)(self.value, self.f.raw(other)))

    return apply


def _comparison(sign: str) -> Callable[[Word, Number], Word]:
    def apply(self: Word, other: Number) -> Word:
        builder = self.f.builder
        return Word(
            self.f, builder.zext(builder.icmp_signed(sign, self.value, self.f.raw(other)), WORD)
        )

    return apply


class Word:
    """An integer, a truth value of 0 or 1, or an address. `a[i]` is the i-th word at address a."""

    def __init__(self, f: Function, value: ir.Value) -> None:
        self.f = f
        self._value = value

    @property
    def value(self) -> ir.Value:
        return self._value

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def pointer(self, pointee: ir.Type = WORD) -> ir.Value:
        return self.f.builder.inttoptr(self.value, pointee.as_pointer())

    def slot(self, index: Number) -> Word:
        """The address of `self[index]`."""
        return self + index * 8

    def __getitem__(self, index: Number) -> Word:
        return Word(self.f, self.f.builder.load(self.slot(index).pointer()))

    def __setitem__(self, index: Number, value: Number) -> None:
        self.f.builder.store(self.f.raw(value), self.slot(index).pointer())

    def atomic(self, op: str, index: Number, value: Number) -> Word:
        """Update `self[index]` with "add" or "xchg", and give what it held."""
        pointer = self.slot(index).pointer()
        return Word(self.f, self.f.builder.atomic_rmw(op, pointer, self.f.raw(value), "seq_cst"))

    def atomic_load(self, index: Number) -> Word:
        return Word(self.f, self.f.builder.load_atomic(self.slot(index).pointer(), "seq_cst", 8))


class Variable(Word):
    """A word that can be assigned. Each use reads its current value."""

    @property
    def value(self) -> ir.Value:
        return self.f.builder.load(self._value)

    def set(self, value: Number) -> None:
        self.f.builder.store(self.f.raw(value), self._value)


class Function:
    """A native function from words to a word, being written."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arity), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.args = [Word(self, arg) for arg in self.function.args]

    def raw(self, number: Number) -> ir.Value:
        return number.value if isinstance(number, Word) else WORD(number)

    def allocate(self, kind: ir.Type) -> ir.Value:
        """Stack space that is taken once, however often this point is reached."""
        block = self.builder.block
        self.builder.position_at_start(self.function.entry_basic_block)
        slot = self.builder.alloca(kind)
        self.builder.position_at_end(block)
        return slot

    def variable(self, initial: Number) -> Variable:
        variable = Variable(self, self.allocate(WORD))
        variable.set(initial)
        return variable

    def stack(self, words: Number) -> Word:
        """Words on the stack, from here until the function returns."""
        return Word(self, self.builder.ptrtoint(self.builder.alloca(WORD, self.raw(words)), WORD))

    def clear(self, words: Word, count: Number) -> Word:
        with self.count(0, count) as index:
            words[index] = 0
        return words

    def choose(self, condition: Word, chosen: Number, other: Number) -> Word:
        return Word(
            self, self.builder.select(self._test(condition), self.raw(chosen), self.raw(other))
        )

    def minimum(self, a: Word, b: Number) -> Word:
        return self.choose(a < b, a, b)

    def magnitude(self, a: Word) -> Word:
        return self.choose(a < 0, a * -1, a)

    def constant(self, number: int) -> Word:
        return Word(self, WORD(number))

    def address_of(self, callee: Function) -> Word:
        return Word(self, self.builder.ptrtoint(callee.function, WORD))

    def call(self, callee: Function | Number, *args: Number) -> Word:
        """Call one of ours, or a C function by address. Words stand for any integer or pointer."""
        if isinstance(callee, Function):
            target = callee.function
        else:
            signature = ir.FunctionType(WORD, [WORD] * len(args))
            target = self.builder.inttoptr(self.raw(callee), signature.as_pointer())
        return Word(self, self.builder.call(target, [self.raw(arg) for arg in args]))

    def call_int(self, callee: Number, *args: Number) -> Word:
        """Call a C function that returns an `int`, and so leaves junk in half of the word."""
        return self.call(callee, *args) & 0xFFFFFFFF

    def intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(self.function.module.declare_intrinsic(name, (), signature), args)

    def leave(self, result: Number = 0) -> None:
        self.builder.ret(self.raw(result))

    def leave_if(self, condition: Word, result: Number = 0) -> None:
        with self.when(condition):
            self.leave(result)

    def when(self, condition: Word) -> AbstractContextManager[object]:
        return self.builder.if_then(self._test(condition))  # type: ignore[no-any-return]

    @contextmanager
    def repeat(self, condition: Callable[[], Word]) -> Iterator[None]:
        test, body, done = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(self._test(condition()), body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    @contextmanager
    def count(self, start: Number, stop: Number) -> Iterator[Word]:
        counter = self.variable(start)
        with self.repeat(lambda: counter < stop):
            yield counter
            counter.set(counter + 1)

    def _test(self, condition: Word) -> ir.Value:
        return self.builder.icmp_signed("!=", condition.value, WORD(0))
