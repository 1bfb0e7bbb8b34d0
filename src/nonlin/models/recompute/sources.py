"""What a storage holds between two writes, and which call put it there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nonlin.frontends.torch import torch_private as private
from nonlin.models.settings import Settings

_ALIGNMENT = 64  # bytes. A GPU's norm adds up in another order if an operand is less aligned


class Place(NamedTuple):
    """The position of a tensor in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def within(self, whole: Tensor) -> Tensor:
        view = whole.new_empty(0, dtype=self.dtype)
        return view.set_(whole.untyped_storage(), self.offset, self.shape, self.strides)


class Version:
    """A tensor's version counter and its value now. It does not keep the tensor's memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._number, self.empty = private.version_of(tensor), tensor.detach()
        self.empty.data = tensor.new_empty(0)

    def is_unchanged(self) -> bool:
        return private.version_of(self.empty) == self._number

    def check(self) -> None:
        if not self.is_unchanged():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor that nonlin recomputes, or recomputes another from"
            )


class Pinned:
    """A storage that recomputation reads: the one that autograd keeps, or a copy."""

    def __init__(self, whole: Tensor, version: Version) -> None:
        self._whole = whole
        self._pinned_at: Version | None = version

    def make_private(self) -> None:
        if self._pinned_at and self._pinned_at.is_unchanged():
            self._whole, self._pinned_at = exact_copy(self._whole), None

    def read(self) -> Tensor:
        if self._pinned_at:
            self._pinned_at.check()
        return self._whole


class Operand(NamedTuple):
    """A tensor that a call read: a view of a source, or a copy that was taken at the time."""

    content: Source | Tensor
    place: Place
    requires_grad: bool


class Origin(NamedTuple):
    """The call that filled a storage."""

    run: Callable[[Sequence[Tensor]], Tensor]
    name: str
    is_inplace: bool
    is_activation: bool
    operands: Sequence[Operand]
    settings: Settings
    place: Place  # of its result


class Source:
    """The contents of a storage between two writes. It keeps the storage only once it is pinned."""

    is_kept = False  # by autograd
    origin: Origin | None = None
    pinned: Pinned | None = None

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage: Callable[[], torch.UntypedStorage | None] = weakref.ref(storage)
        self.nbytes, self.version = storage.nbytes(), Version(tensor)
        # Such as a buffer, or memory that NumPy shares. Code that no mode sees may write to it.
        self.is_external = private.base_of(tensor).grad_fn is None or not storage.resizable()

    @property
    def is_free(self) -> bool:
        """Whether reading it in backward takes no more memory."""
        return self.is_kept or self.pinned is not None

    def is_current(self) -> bool:
        return self._storage() is not None and self.version.is_unchanged()

    def retire(self) -> None:
        """The storage may no longer hold these contents. Plans that read them get a copy."""
        if self.pinned:
            self.pinned.make_private()
        self._storage = lambda: None

    def pin(self) -> Pinned:
        if self.pinned is None:
            whole = self.version.empty.new_empty(0, dtype=torch.uint8).set_(self._storage())  # type: ignore[arg-type]
            self.pinned, self.origin = Pinned(whole, self.version), None
            if not self.is_kept:  # the model is free to overwrite what autograd does not keep
                self.pinned.make_private()
        return self.pinned


def span_of(tensor: Tensor) -> int:
    """The number of elements from its first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def exact_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, so that PyTorch picks the same kernel for it."""
    tensor = tensor.detach()
    lead = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    if not lead and tensor.is_contiguous():
        return tensor.clone()
    span = span_of(tensor)
    memory = tensor.new_empty(lead + span)
    memory[lead:] = tensor.as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)
