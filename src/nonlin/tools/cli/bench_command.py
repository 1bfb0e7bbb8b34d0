"""Time the kernels beside other libraries. Exits with 1 if one computes another function."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
from typing import Any

from tqdm import tqdm

from nonlin import reports
from nonlin.backends.threads import get_num_threads, set_num_threads
from nonlin.catalog import UNARY, VARIANTS
from nonlin.dtypes import BFLOAT16, FLOAT32
from nonlin.extras import require
from nonlin.tools.bench import model_report, rows
from nonlin.tools.bench.cases import CASES
from nonlin.tools.bench.peers import PEERS
from nonlin.tools.bench.speed_plot import plot
from nonlin.tools.bench.workload import LAYOUTS, Workload
from nonlin.tools.cli import arguments

_PACKAGES = {"compile": "torch", "numpy": "scipy"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, ("forward", "both"), "throughput against size")
    parser.add_argument("--size", nargs="+", type=arguments.count, help="elements (default: 2^20)")
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=["contiguous"])
    parser.add_argument(
        "--peer", nargs="+", choices=[*PEERS, "all"], help="default: torch, or else numpy"
    )
    parser.add_argument(
        "--array", choices=("torch", "numpy", "jax"), help="whose arrays nonlin is called on"
    )
    parser.add_argument("--threads", type=arguments.count, help="for every library alike")
    parser.add_argument("--rounds", type=arguments.count, default=9)
    parser.add_argument("--case", nargs="+", choices=CASES, help="run these instead")
    group = parser.add_argument_group("a whole model, stock and patched")
    group.add_argument("--model", metavar="NAME", help="a Hugging Face name or folder")
    model_report.add_model_arguments(group)


def run(args: argparse.Namespace) -> int:
    return reports.show(report(args))


def report(args: argparse.Namespace) -> reports.Outcome:
    args.dtypes = arguments.chosen_dtypes(args, [FLOAT32] if args.plot else [FLOAT32, BFLOAT16])
    has_torch = importlib.util.find_spec("torch") is not None
    args.array = args.array or ("torch" if has_torch else "numpy")
    is_own = not all(each.record for each in (*args.activations, *args.activation))
    usual = ["torch", "compile"] if is_own and has_torch else [args.array]
    peers = args.peer or (usual if args.device == "cpu" else ["all"])
    available = list(PEERS) if args.device == "cpu" else ["torch", "compile"]
    args.peer = available if "all" in peers else peers
    if args.device != "cpu" and (args.array != "torch" or set(args.peer) - set(available)):
        raise ValueError(f"on {args.device}, choose --array torch, and --peer torch or compile")
    if args.plot:
        require("matplotlib", extra="plot")
    _use_threads(args.threads, has_torch)

    content: dict[str, Any]
    if args.model:
        content = model_report.run_model(args)
        kind, text, packages = (
            "model",
            model_report.format_model(content),
            ["torch", "transformers"],
        )
    else:
        content = {"array": args.array, "rows": _measure(args)}
        kind, text = "bench", rows.format_rows(content["rows"])
        packages = [_PACKAGES.get(name, name) for name in (args.array, *args.peer)]
    facts = {**reports.machine(args.device, packages), "threads": get_num_threads()}
    text = f"{reports.describe(facts)}, {facts['threads']} threads\n\n{text}"
    if args.plot and not args.model:
        plot(content["rows"], args.plot)
    found = content.get("rows", [])
    return reports.Outcome(
        reports.to_json(kind, {**content, "machine": facts}) if args.json else text,
        found,
        passed=not any(row.get("disagree") for row in found),
    )


def _use_threads(threads: int | None, has_torch: bool) -> None:
    set_num_threads(threads or get_num_threads())
    if hasattr(os, "sched_setaffinity"):  # XLA takes no setting, but counts these
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: threads or None])
    if has_torch:
        require("torch", extra="torch").set_num_threads(get_num_threads())


def _measure(args: argparse.Namespace) -> list[rows.Row]:
    if args.case:
        cases = tqdm(args.case, leave=False, disable=None)
        return [row for name in cases for row in CASES[name](args.rounds)]
    usual = (
        [VARIANTS[name] for name in ("relu", "sigmoid", "gelu")] if args.plot else UNARY.values()
    )
    sizes = [1 << power for power in range(12, 28)] if args.plot else [1 << 20]
    combinations = list(
        itertools.product(
            args.dtypes,
            args.direction,
            args.layout,
            args.size or (sizes if args.plot or args.device == "cpu" else [1 << 27]),
            [*args.activations, *args.activation] or usual,
        )
    )
    return [
        rows.measure(
            Workload(variant, dtype, size, direction == "both", layout, args.device),
            args.array,
            args.peer,
            args.rounds,
        )
        for dtype, direction, layout, size, variant in tqdm(combinations, leave=False, disable=None)
    ]
