"""Looking at what autograd keeps."""

from contextlib import contextmanager

import torch


@contextmanager
def saved_tensors():
    """The list of tensors that are saved for backward inside the block."""
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved
