"""A PyTorch module around any activation."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn


class ActivationModule(nn.Module):
    """What `activation.module(...)` returns. Tensors among the parameters are registered."""

    __module__ = "nonlin.nn"  # the name that pickles hold

    def __init__(self, activation: Any, /, *, inplace: bool = False, **parameters: Any):
        super().__init__()
        self.activation = activation
        self.inplace = inplace
        self.parameter_names = tuple(parameters)
        signature = inspect.signature(activation)
        known = [name for name in list(signature.parameters)[1:] if name not in ("out", "inplace")]
        for name, value in parameters.items():
            if name not in known:
                raise TypeError(f"{activation.__name__} has no parameter {name!r}; it has {known}")
            if hasattr(self, name):
                raise TypeError(f"a module cannot hold a parameter named {name!r}; rename it")
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, input: Tensor, *others: Tensor) -> Any:
        parameters = {name: getattr(self, name) for name in self.parameter_names}
        return self.activation(input, *others, **parameters, inplace=self.inplace)

    def extra_repr(self) -> str:
        parts = [self.activation.__name__]
        for name in self.parameter_names:
            value = getattr(self, name)
            shown = f"<tensor {tuple(value.shape)}>" if isinstance(value, Tensor) else repr(value)
            parts.append(f"{name}={shown}")
        return ", ".join(parts + ["inplace=True"] * self.inplace)
