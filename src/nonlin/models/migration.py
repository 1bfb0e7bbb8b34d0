"""Opening a model that release 0.1 pickled."""

from torch import nn

from nonlin.models import forwards, patching
from nonlin.models.recompute.tracker import Scope


def revive(kind: type[nn.Module], captures: bool, gates: object, recomputes: bool) -> nn.Module:
    scope = Scope.EVERYTHING if recomputes else Scope.GATES if gates else None
    module = forwards.blank(kind, captures, scope)
    if recomputes:
        _keep_exclusions(module, set())
    return module


def _keep_exclusions(module: nn.Module, seen: set[int]) -> None:
    """An excluded activation was stored as a stock one, which a tracker would now reach."""

    def fill(state: dict[str, object]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _keep_exclusions(module, seen)

    if "training" not in vars(module):  # pickle has yet to fill it: a child too, in a cycle
        vars(module)["__setstate__"] = fill
    elif id(module) not in seen:
        seen.add(id(module))
        if patching.has_stock_activation(module):
            forwards.install(module, False, Scope.EXCLUDED)
        for child in module.children():
            _keep_exclusions(child, seen)
