"""What PyTorch's allocator gives out during some work."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

from nonlin.utils.locks import without_collection

T = TypeVar("T")


def held_after(work: Callable[[], T], device: str = "cpu") -> tuple[T, int]:
    """The result, and the bytes that PyTorch's allocator gave out for it and did not get back."""
    return allocations(work, device)[:2]


def allocations(work: Callable[[], T], device: str = "cpu") -> tuple[T, int, int | None]:
    """The result, the bytes held after it, and the most held meanwhile, which MPS does not tell."""
    with without_collection():  # which would free the garbage of earlier work
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before, result = torch.cuda.memory_allocated(), work()
            peak = torch.cuda.max_memory_allocated()
            return result, torch.cuda.memory_allocated() - before, peak - before
        if device == "mps":
            before = torch.mps.current_allocated_memory()
            return work(), torch.mps.current_allocated_memory() - before, None
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = work()
    events = profile.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    totals = [0, *accumulate(size for _, size in changes)]
    return result, totals[-1], max(totals)
