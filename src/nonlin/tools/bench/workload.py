"""What one row of the benchmark computes, and on which arrays."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nonlin.dtypes import DType
from nonlin.frontends.ndarrays import TO_NUMPY
from nonlin.tools.catalog import Variant
from nonlin.utils.extras import require
from nonlin.utils.printing import short_bytes, short_count

LAYOUTS = ("contiguous", "rows", "channels-last", "step-2", "mixed")
_ROW = 256
_WIDTH = 1024
_LEAST_ARRAYS = 3  # an input, a grad_output and a destination


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark: an activation, its arrays and a direction."""

    variant: Variant
    dtype: DType
    size: int  # elements of the result
    backward: bool  # forward and then backward
    layout: str = "contiguous"
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.layout != "contiguous" and self.size % _WIDTH:
            raise ValueError(
                f"the layout {self.layout} takes a size that is a multiple of {_WIDTH}"
            )
        if self.layout != "contiguous" and self.variant.is_halved:
            raise ValueError(f"{self.variant.name} is timed only with --layout contiguous")
        needed = _LEAST_ARRAYS * self.size * self.dtype.size
        try:
            np.empty(needed, np.uint8)  # which touches none of it
        except (MemoryError, ValueError):
            raise ValueError(
                f"{short_count(self.size)} elements of {self.dtype} need over "
                f"{short_bytes(needed)}, which cannot be allocated here; choose a smaller --size"
            ) from None

    @cached_property
    def inputs(self) -> list[np.ndarray]:
        if self.variant.is_halved:
            return [self._random(2 * self.size, 0)]
        return [self._arranged(seed) for seed in range(self.variant.arity)]

    @cached_property
    def grad_output(self) -> np.ndarray:
        if self.layout == "mixed":
            return self._random(self.size, 9).reshape(_WIDTH, -1).T
        dense = np.empty_like(self.inputs[0], shape=self.size if self.variant.is_halved else None)
        dense[...] = self._random(self.size, 9).reshape(dense.shape)
        return dense

    @cached_property
    def tensors(self) -> list[Any]:
        return [self.to_tensor(array).requires_grad_(self.backward) for array in self.inputs]

    def to_tensor(self, array: np.ndarray) -> Any:
        """The same values and strides, in memory that PyTorch allocated."""
        torch = require("torch", extra="torch")
        values = torch.from_numpy(array.view(f"i{array.itemsize}"))
        values = values.view(getattr(torch, self.dtype.name))
        tensor = values.new_empty_strided(values.shape, values.stride(), device=self.device)
        return tensor.copy_(values)

    def _arranged(self, seed: int) -> np.ndarray:
        match self.layout:
            case "rows":
                return self._random(2 * self.size, seed).reshape(-1, 2 * _ROW)[:, :_ROW]
            case "step-2":
                return self._random(2 * self.size, seed)[::2]
            case "channels-last":
                return self._random(self.size, seed).reshape(-1, 2, 2, _ROW).transpose(0, 3, 1, 2)
            case "mixed":
                return self._random(self.size, seed).reshape(-1, _WIDTH)
        return self._random(self.size, seed)

    def _random(self, count: int, seed: int) -> np.ndarray:
        # A block is repeated: drawing 2^27 normal values would take longer than the benchmark.
        block = 2 * np.random.default_rng(seed).standard_normal(min(count, 1_000_003))
        return np.tile(block.astype(TO_NUMPY[self.dtype]), math.ceil(count / block.size))[:count]
