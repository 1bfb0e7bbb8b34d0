"""Telling that a user's function draws random numbers, of which a kernel would keep one draw."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn


class Draws:
    """The generators that one function may draw from, by name, over several runs of it.

    A generator that the function seeds ends each run in the same state, and so gives a constant.
    """

    def __init__(self, source: Callable[..., object]) -> None:
        self._source = inspect.unwrap(source)
        # How to read the state of each generator that this very thread was seen to draw from.
        self.seen: dict[str, Callable[[], object]] = {}
        self._states: dict[str, object] = {}

    def remember_states(self) -> None:
        self._states = {name: read() for name, read in (self._visible() | self.seen).items()}

    def is_suspect(self, name: str) -> bool:
        """Whether a generator has moved since then. It raises if this thread was seen to do so."""
        moved = self._moved()
        if any(label in self.seen for label in moved):
            self.refuse(name)
        return bool(moved)

    def refuse(self, name: str) -> NoReturn:
        moved = ", ".join(self._moved() or self.seen)
        cause = f"draws random numbers with {moved}"
        if not moved:
            cause = "draws random numbers (np.random, random) or reads something else that changes"
        raise TypeError(
            f"{name} {cause}, but a kernel would keep one value for ever. Make the array outside "
            "the definition, and pass it as an argument"
        )

    def _moved(self) -> list[str]:
        readers = self._visible() | self.seen
        return [
            name
            for name, state in self._states.items()
            if name in readers and readers[name]() != state
        ]

    def _visible(self) -> dict[str, Callable[[], object]]:
        """Python's and NumPy's global generators, and those that the function names."""
        variables: dict[str, object] = {}
        attributes: tuple[str, ...] = ()
        with suppress(TypeError, ValueError):  # it is no plain function, or a cell is empty
            closure = inspect.getclosurevars(self._source)
            variables = {**closure.globals, **closure.nonlocals}
            attributes = self._source.__code__.co_names
        methods = {"random": random.random}
        if hasattr(sys.modules.get("numpy.random"), "random"):
            methods["np.random"] = sys.modules["numpy.random"].random
        found: dict[str, Callable[[], object]] = {}
        for name, value in (variables | methods).items():
            generator = getattr(value, "__self__", value) if inspect.isroutine(value) else value
            is_pythons = isinstance(generator, random.Random) and not isinstance(
                generator, random.SystemRandom
            )
            if is_pythons or type(generator).__module__.startswith("numpy.random"):
                called = [attribute for attribute in attributes if hasattr(generator, attribute)]
                is_whole = name in methods or generator is value
                found[".".join([name, *called[-1:]]) if is_whole else name] = partial(
                    pickle.dumps, generator
                )
        return found
