"""A test mode that keeps every dropped tensor, and compares its bits with the recomputed one."""

from contextlib import contextmanager
from unittest import mock

import torch

from nonlin.models.recompute.plan import DroppedTensor


def _bits(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.detach().contiguous().flatten().view(torch.uint8).clone()


@contextmanager
def checked_recomputation():
    """It gives the dropped tensors. Those that backward did not ask for are checked at the end."""
    originals, unread, wrong = {}, set(), []
    drop, unpack = DroppedTensor.__init__, DroppedTensor.unpack

    def drop_and_keep(self, saved, *rest):
        drop(self, saved, *rest)
        originals[self] = _bits(saved), saved.stride()
        unread.add(self)

    def unpack_and_compare(self):
        made = unpack(self)
        unread.discard(self)
        bits, strides = originals[self]
        if made.stride() != strides or not torch.equal(_bits(made), bits):
            wrong.append(self._plan.describe())
        return made

    with mock.patch.multiple(DroppedTensor, __init__=drop_and_keep, unpack=unpack_and_compare):
        yield originals
        for dropped in list(unread):
            dropped.unpack()
    assert not wrong, f"recomputed with other bits: {wrong}"
