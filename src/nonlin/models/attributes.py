"""The `__dict__` of a patched module, which leaves nonlin's entries out of every copy.

An instance's `forward` is bound to that instance. A library that clones a module by copying its
`__dict__`, as meta-learning ones do, would otherwise get a clone that runs the original's weights.
"""

from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView

from nonlin.frontends.torch.torch_private import REPLICATE

INNER = "_nonlin_inner"  # the forward that the instance already had, if any
HOOKS = "__reduce_ex__", "__prepare_scriptable__", REPLICATE


class PatchedAttributes(dict[str, object]):
    """A module's `__dict__`. Attribute lookup sees every entry, and a copy only the stock ones."""

    ours: Callable[[], object]  # a weak reference to our forward

    def has_our_forward(self) -> bool:
        return self.get("forward", self) is self.ours()

    def copy(self) -> dict[str, object]:
        stock = {key: value for key, value in super().items() if key not in HOOKS}
        if self.has_our_forward():
            del stock["forward"]
            if INNER in stock:
                stock["forward"] = stock.pop(INNER)
        elif self.ours() is None:
            stock.pop(INNER, None)
        return stock

    def pop(self, key: str, /, *default: object) -> object:
        """Transformers pops an instance's forward at `train()`, to get back to the class's."""
        return super().pop(INNER if key == "forward" and self.has_our_forward() else key, *default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return self.copy().keys()

    def values(self) -> ValuesView[object]:  # type: ignore[override]
        return self.copy().values()

    def items(self) -> ItemsView[str, object]:  # type: ignore[override]
        return self.copy().items()

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.items())
