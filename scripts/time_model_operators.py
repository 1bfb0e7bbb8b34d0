"""Step and inference times of a patched model, without the noise of the operators it shares.

    python scripts/time_model_operators.py pp_lcnet [--dtype bfloat16] [--lora] [--rounds 7]

Matrix products, convolutions and attention run alike in every contender, and their
noise hides a few percent. So each is charged the median of all contenders for those, and its own
time for the rest: the other operators, our kernels and Python.
"""

import argparse
import re
import statistics
import time
from functools import partial

import torch

from nonlin.dtypes import parse_dtype
from nonlin.tools.bench import model_loading
from nonlin.tools.bench.model_steps import Contender

SHARED = re.compile(r"aten::.*(mm|convolution|attention)")


def split_time(work):
    with torch.autograd.profiler.profile() as profile:
        start = time.perf_counter()
        work()
        total = time.perf_counter() - start
    shared = sum(e.self_cpu_time_total for e in profile.function_events if SHARED.match(e.name))
    return shared / 1e6, total - shared / 1e6


def compare(label, works, rounds):
    times = {name: [] for name in works}
    for number in range(rounds + 1):
        for name in list(works)[:: -1 if number % 2 else 1]:
            times[name].append(split_time(works[name]))
    shared = statistics.median(each for found in times.values() for each, _ in found[1:])
    steps = {name: shared + statistics.median(t for _, t in times[name][1:]) for name in works}
    ratios = [f"{name} {each / steps['stock']:.3f}" for name, each in list(steps.items())[1:]]
    print(f"{label}: stock {1000 * steps['stock']:.0f} ms,", ", ".join(ratios), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", type=parse_dtype, default="float32")
    parser.add_argument("--lora", action="store_true")
    for option in ("--batch", "--length"):
        parser.add_argument(option, type=int)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = model_loading.load(args.model, args.dtype, "cpu")
    inputs = model_loading.example_inputs(args.model, model, args.batch, args.length)
    model = model_loading.for_training(model, lora=args.lora, checkpointing=False)
    names = "stock", "patch", "recompute"
    contenders = [Contender(name, model, inputs, compiled=False) for name in names]
    compare("training", {each.name: each.step for each in contenders}, args.rounds)
    works = {each.name: partial(each.model.eval(), **inputs) for each in contenders[:2]}
    with torch.no_grad():
        compare("inference", works, args.rounds)


if __name__ == "__main__":
    main()
