"""Opening a model that release 0.1 pickled."""

from __future__ import annotations

from typing import Any

from torch import nn

from nonlin.models import forwards, patching


def revive(kind: type[nn.Module], captures: bool, gates: Any, recomputes: bool) -> nn.Module:
    module = forwards.blank(
        kind, captures, "chains" if recomputes else "products" if gates else None
    )

    def fill(state: Any) -> None:
        # An excluded activation was stored as a stock one, which a ledger would now reach.
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        for each in filter(patching.has_stock_activation, module.modules()):
            forwards.attach(each, False, "nothing")

    if recomputes:
        vars(module)["__setstate__"] = fill
    return module
