"""The built-ins as a list of things to measure: one variant for each distinct kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nonlin.core import Activation
from nonlin.definitions import activations
from nonlin.definitions.shapes import Halved
from nonlin.extras import require
from nonlin.ir.formula import Formula

# For parameters that have no default.
_EXAMPLES = {"weight": 0.25, "threshold": 0.5, "value": -2.0}
_OTHER_NAMES = {
    "swish": "silu",
    "gelunew": "gelu_tanh",
    "relu2": "squared_relu",
    "expit": "sigmoid",
}


@dataclass(frozen=True, eq=False)
class Variant:
    """An activation with a value for each `Literal` parameter and each that has no default."""

    name: str
    activation: Activation = field(repr=False)
    choices: dict[str, Any] = field(repr=False)
    parameters: dict[str, Any] = field(repr=False)  # the choices among them

    @property
    def arity(self) -> int:
        return len(self.activation._definition.inputs)

    @property
    def is_halved(self) -> bool:
        """Whether its two inputs can only be given as the halves of one array."""
        return isinstance(self.activation, Halved)

    @property
    def formula(self) -> Formula:
        return self.bound()[0]

    def bound(self) -> tuple[Formula, tuple[float, ...]]:
        definition = self.activation._definition
        formula, _, scalars = definition.bind(definition.defaults(**self.parameters))
        return formula, scalars

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        return self.activation(*arrays, **self.parameters, **options)

    def backward(self, dy: Any, *arrays: Any) -> Any:
        return self.activation.backward(dy, *arrays, **self.parameters)

    def in_torch(self) -> Callable[..., Any]:
        """The same function as a PyTorch user would write it."""
        torch = require("torch", extra="torch")
        functional, name, parameters = (
            torch.nn.functional,
            self.activation.__name__,
            self.parameters,
        )
        written: dict[str, Callable[..., Any]] = {
            "sigmoid": torch.sigmoid,
            "tanh": torch.tanh,
            "prelu": lambda x: functional.prelu(x, x.new_full((1,), parameters["weight"])),
            "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
            "squared_relu": lambda x: torch.square(functional.relu(x)),
            "swiglu": lambda gate, up: functional.silu(gate) * up,
            "geglu": lambda gate, up: functional.gelu(gate, **parameters) * up,
            "reglu": lambda gate, up: functional.relu(gate) * up,
        }
        if name in written:
            return written[name]
        function = getattr(functional, name)
        return (lambda x: function(x, **parameters)) if parameters else function


def _variants_of(activation: Activation) -> list[Variant]:
    parameters = activation._definition.parameters
    literal = [each for each in parameters if each.choices]
    required = {each.name: _EXAMPLES[each.name] for each in parameters if each.is_required}
    found = []
    for values in itertools.product(*(each.choices for each in literal)):
        pairs = zip(literal, values, strict=True)
        choices = {each.name: value for each, value in pairs if value != each.default}
        name = "_".join([activation.__name__, *map(str, choices.values())])
        found.append(Variant(name, activation, choices, {**required, **choices}))
    return found


VARIANTS = {v.name: v for each in activations.values() for v in _variants_of(each)}
UNARY = {name: variant for name, variant in VARIANTS.items() if variant.arity == 1}


def find_variant(spelling: str) -> Variant:
    """Case, dashes and underscores do not matter, and a few other names are known."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    wanted = plain(_OTHER_NAMES.get(plain(spelling), spelling))
    for name, variant in VARIANTS.items():
        if plain(name) == wanted:
            return variant
    raise ValueError(f"unknown activation {spelling!r}; choose from {', '.join(VARIANTS)}")
