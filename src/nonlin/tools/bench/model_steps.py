"""The memory and time of a training step, for one model with and without `patch`."""

from __future__ import annotations

import copy
import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import trange

from nonlin.models import patch

T = TypeVar("T")


def held_after(work: Callable[[], T], device: str = "cpu") -> tuple[T, int]:
    """The result, and the bytes that PyTorch's allocator gave out for it and did not get back."""
    with _without_collection():  # which would free the garbage of earlier work
        if device != "cpu":
            is_cuda = device == "cuda"
            used = torch.cuda.memory_allocated if is_cuda else torch.mps.current_allocated_memory
            before = used()
            return work(), used() - before
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = work()
    events = profile.kineto_results.events()  # type: ignore[union-attr]
    return result, sum(each.nbytes() for each in events if each.name() == "[memory]")


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Contender:
    def __init__(
        self, name: str, model: nn.Module, inputs: dict[str, Tensor], *, compiled: bool
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.device = next(iter(inputs.values())).device.type
        # All read the same weights, so none is favoured by where its memory lies.
        self.model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        report = None if name == "stock" else patch(self.model, recompute=name == "recompute")
        self.swapped = len(report.swapped) if report else 0
        self.call = torch.compile(self.model) if compiled else self.model

    def output(self) -> Tensor:
        torch.manual_seed(0)  # the same dropout and targets for all
        outputs = self.call(**self.inputs)
        output: Tensor = outputs.get("logits", outputs[0])
        return output

    def loss(self) -> Tensor:
        return _cross_entropy(self.output())

    def backward(self, loss: Tensor) -> list[Tensor]:
        loss.backward()
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        self.model.zero_grad()
        return gradients

    def timed_step(self) -> float:
        with _without_collection():
            start = self._clock()
            self.backward(self.loss())
            return self._clock() - start

    def _clock(self) -> float:
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def compare(
    model: nn.Module, inputs: dict[str, Tensor], *, compiled: bool, rounds: int
) -> list[dict[str, Any]]:
    # Under a compiler, recomputation stands aside.
    names = ["stock", "patch"] if compiled else ["stock", "patch", "recompute"]
    contenders = [_Contender(name, model, inputs, compiled=compiled) for name in names]
    rows = _memory_rows(contenders)
    seconds: list[list[float]] = [[] for _ in contenders]
    for number in trange(rounds, unit="round", leave=False, disable=None):
        for turn in range(len(contenders)):
            index = (number + turn) % len(contenders)  # each goes first in turn
            seconds[index].append(contenders[index].timed_step())
    for row, times in zip(rows, seconds, strict=True):
        ratios = [ours / stock for ours, stock in zip(times, seconds[0], strict=True)]
        row.update(seconds=_spread(times), time_ratio=_spread(ratios))
    return rows


def _memory_rows(contenders: Sequence[_Contender]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    stock: list[Tensor] = []
    for each in contenders:
        # This first step also compiles kernels and fills caches, which are not to be counted.
        output = each.output()
        loss, held_by_loss = held_after(partial(_cross_entropy, output), each.device)
        gradients = each.backward(loss)
        stock = stock or gradients
        differences = (ours - theirs for ours, theirs in zip(gradients, stock, strict=True))
        held = held_after(each.loss, each.device)[1]
        rows.append(
            {
                "name": each.name,
                "swapped": each.swapped,
                "held_bytes": held - held_by_loss,
                "held_with_loss_bytes": held,
                "loss": loss.item(),
                "gradient_difference": _norm(differences) / (_norm(stock) or 1),
            }
        )
    return rows


def _cross_entropy(output: Tensor) -> Tensor:
    """Over the last axis, against random targets."""
    scores = output.flatten(0, -2).float()
    targets = torch.randint(scores.shape[1], scores.shape[:1], device=scores.device)
    return nn.functional.cross_entropy(scores, targets)


def _norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.stack([each.cpu().double().norm() for each in tensors]).norm())


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
