"""Interleaved timing: every contender runs in every round, so that noise falls on all alike."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

from nonlin.utils.locks import without_collection

Call = Callable[[], object]

_BATCH_SECONDS = 0.006
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def interleave(
    calls: Mapping[str, Call], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Seconds per call, for each contender and round."""
    _steady_the_allocator()
    clock = _host_seconds if device == "cpu" else _device_clock(device)
    repeats = {}
    for name, call in calls.items():
        call()
        singles = [clock(call, 1)]
        while len(singles) < 30 and sum(singles) < 0.1:  # the heap grows over the first few
            singles.append(clock(call, 1))
        repeats[name] = max(1, round(_BATCH_SECONDS / min(singles)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    with without_collection():
        for index in range(rounds):
            for name in list(calls)[:: -1 if index % 2 else 1]:
                _wait_for_idle_threads()
                if repeats[name] > 1:
                    clock(calls[name], repeats[name] // 2)  # wakes its threads, refills the caches
                times[name].append(clock(calls[name], repeats[name]))
    return times


def summarise(seconds: list[float]) -> dict[str, float]:
    """The median, and the distance between the quartiles as a share of it."""
    low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
    return {"median": median, "spread": (high - low) / median}


def ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def _steady_the_allocator() -> None:
    """Have glibc keep freed blocks of up to 32 MB, for every contender alike.

    Its own rule depends on a process's history: a 4 MB output may or may not be mapped anew at
    each call, which changes the time tenfold.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _host_seconds(call: Call, repeats: int, wait: Call = lambda: None) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def _device_clock(device: str) -> Callable[[Call, int], float]:
    backend = getattr(sys.modules["torch"], device)

    def by_the_host(call: Call, repeats: int) -> float:
        backend.synchronize()
        return _host_seconds(call, repeats, backend.synchronize)

    def by_events(call: Call, repeats: int) -> float:
        start, end = backend.Event(enable_timing=True), backend.Event(enable_timing=True)
        backend.synchronize()
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        backend.synchronize()
        return float(start.elapsed_time(end)) / 1000 / repeats

    # Apple's events are timed by callbacks on the host, and can come out reversed.
    return by_events if device == "cuda" else by_the_host


def _wait_for_idle_threads() -> None:
    """One library's spinning threads would take a core from the next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.004)
        if time.process_time() - used < 0.001:
            return
