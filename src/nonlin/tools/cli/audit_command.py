"""Measure error against independent references. Exits with 1 if a bound is broken."""

import argparse
import re
from dataclasses import asdict

from tqdm import tqdm

from nonlin.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from nonlin.tools import reports
from nonlin.tools.audit.error_plot import plot
from nonlin.tools.audit.inputs import Inputs, inputs_for, sampled
from nonlin.tools.audit.measure import Finding, measure
from nonlin.tools.audit.own_check import check_of
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.catalog import TRIALS, VARIANTS, Variant
from nonlin.tools.cli import arguments
from nonlin.utils.extras import require
from nonlin.utils.printing import Columns, short_count

# What the command means when it is given nothing, and what it then adds.
QUICK_LOOK = "--dtype float32 bfloat16 --samples 2^17"
MORE = """That was a quick look. For more, see nonlin audit --help, or try:
  nonlin audit --dtype float16 bfloat16 float32 float64    every dtype, and more inputs
  nonlin audit gelu --dtype float32 --exhaustive           all 2^32 inputs"""
_WIDTHS = {
    "dtype": 8,
    "direction": 0,
    "inputs": 13,
    "max ULP": 9,
    "bound": 6,
    "at x": 15,
    "NaN, inf": 0,
    "position": 9,
    "bits vs CPU": 0,
    "verdict": 0,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, ("forward", "backward"), "the curves and errors")
    parser.add_argument("--library", choices=("nonlin", "torch"), default="nonlin")
    parser.add_argument("--exhaustive", action="store_true", help="all 2^32 float32 inputs")
    parser.add_argument(
        "--samples",
        type=arguments.count,
        help="default: 2^22 in float32, 4096 in float64; fewer for your own",
    )


def report(args: argparse.Namespace, *, is_live: bool = False) -> reports.Outcome:
    named = [*args.activations, *args.activation] or list(VARIANTS.values())
    chosen = {variant.activation for variant in named}
    variants = named + [trial for trial in TRIALS if trial.activation in chosen]
    dtypes = arguments.chosen_dtypes(args, list(FLOATS.values()))
    require("scipy", extra="audit")
    if args.plot:
        require("matplotlib", extra="plot")
    if args.library == "torch":
        require("torch", extra="torch")
    subject = Subject(args.library, args.device)
    checks = [
        (check_of(variant, dtype, direction == "backward"), _inputs(args, variant, dtype))
        for variant in variants
        for dtype in dtypes
        for direction in args.direction
    ]
    facts = reports.machine(args.device, ["scipy", "mpmath", "torch"])
    said = reports.Transcript(reports.describe(facts), is_live=is_live)
    widths = {"activation": max(len(variant.name) for variant in variants), **_WIDTHS}
    if FLOAT64 in dtypes:
        widths["at x"] += 9
    if args.device == "cpu":
        del widths["bits vs CPU"]
    table, findings = Columns(said.say, widths), []
    total = sum(inputs.blocks for _, inputs in checks)
    with tqdm(total=total, unit="block", leave=False, disable=None) as bar:
        for check, inputs in checks:
            findings.append(measure(check, subject, inputs, bar.update))
            table.add(_cells(findings[-1]))

    notes = [
        f"{finding.activation}, {finding.dtype}, {finding.direction}: {note}"
        for finding in findings
        for note in finding.notes
    ]
    if notes:
        said.say("\n".join(["", *notes]))
    passed = sum(finding.passed for finding in findings)
    said.say(f"\n{args.library}: {passed} of {len(findings)} within the bounds")
    if args.plot:
        plot(named, dtypes[0] if args.dtype else FLOAT32, args.device, args.plot)
    content = {"library": args.library, "machine": facts, "rows": list(map(asdict, findings))}
    return reports.outcome(
        "audit", content, said, as_json=args.json, passed=passed == len(findings)
    )


def run(args: argparse.Namespace) -> int:
    return arguments.run_report(report, args)


def _inputs(args: argparse.Namespace, variant: Variant, dtype: DType) -> Inputs:
    if variant.record:
        return inputs_for(dtype, args.samples, exhaustive=args.exhaustive)
    if args.exhaustive:
        raise ValueError(f"{variant.name} is judged by mpmath, too slowly for --exhaustive")
    return sampled(dtype, args.samples or (512 if dtype is FLOAT64 else 2048))


def _cells(found: Finding) -> dict[str, str]:
    wrong = found.wrong_special_values
    return {
        "activation": found.activation,
        "dtype": found.dtype,
        "direction": found.direction,
        "inputs": re.sub(r"^\d+", lambda number: short_count(int(number[0])), found.inputs),
        "max ULP": f"{found.max_ulp:.4g}",
        "bound": f"{found.bound:.4g}",
        "at x": f"{found.worst_input:.{17 if found.dtype == 'float64' else 9}g}",
        "NaN, inf": f"wrong at {wrong}" if wrong else "right",
        "position": "matters" if found.depends_on_position else "no effect",
        "bits vs CPU": f"{found.differences_from_cpu} differ",
        "verdict": "ok" if found.passed else "FAILED",
    }
