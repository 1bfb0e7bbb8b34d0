"""What a storage holds between two writes, and where a tensor lies in it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.frontends.torch import torch_private as private


class Place(NamedTuple):
    dtype: torch.dtype
    shape: Any
    strides: tuple[int, ...]
    offset: Any

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def within(self, whole: Tensor) -> Tensor:
        made = whole.new_empty(0, dtype=self.dtype)
        return made.set_(whole.untyped_storage(), self.offset, self.shape, self.strides)


class Source:
    """It keeps the storage alive only once it is pinned, for recipes to start from."""

    is_kept = is_pinned = is_copy = False  # the first is by autograd
    is_exposed = False  # to writes that change no version
    made: Any = None  # the term that made it
    place: Any = None  # where that term's result lies
    pads: Any = None
    recipe: Any = None

    def __init__(self, tensor: Tensor) -> None:
        self.storage: Any = weakref.ref(storage := tensor.untyped_storage())
        self.nbytes, self.version = storage.nbytes(), private.version_of(tensor)
        self.witness = tensor.detach()  # it shares the version counter, but not the memory
        self.witness.data = tensor.new_empty(0)

    @property
    def is_free(self) -> bool:
        return self.is_kept or self.is_pinned

    def is_current(self) -> bool:
        return self.storage() is not None and private.version_of(self.witness) == self.version

    def check(self) -> None:
        if private.version_of(self.witness) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor that nonlin recomputes, or recomputes another from"
            )

    def pin(self) -> None:
        if not self.is_pinned:
            self.whole = self.witness.new_empty(0, dtype=torch.uint8).set_(self.storage())
            self.is_pinned, self.made = True, None  # so a recipe holds no earlier history
            if not self.is_kept:  # the model is free to overwrite what autograd does not keep
                self.protect()

    def protect(self) -> None:
        if self.is_pinned and not self.is_copy and self.is_current():
            self.whole, self.is_copy = self.whole.clone(), True

    def get(self) -> Tensor:
        if not self.is_copy:
            self.check()
        return self.whole


@dataclass(eq=False)
class Use:
    source: Any  # a Source, or the recipe for one
    place: Place
    is_small: bool = False
    alive: Tensor | None = None  # a small one, until it is pinned
