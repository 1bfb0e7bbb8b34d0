"""Measure error against independent references. Exits with 1 if a bound is broken."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from tqdm import tqdm

from nonlin import reports
from nonlin.catalog import TRIALS, VARIANTS, Variant
from nonlin.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from nonlin.extras import require
from nonlin.tools.audit.error_plot import plot
from nonlin.tools.audit.inputs import Inputs, inputs_for, sampled
from nonlin.tools.audit.measure import Finding, measure
from nonlin.tools.audit.own_check import check_of
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, ("forward", "backward"), "the curves and errors")
    parser.add_argument("--library", choices=("nonlin", "torch"), default="nonlin")
    parser.add_argument("--exhaustive", action="store_true", help="all 2^32 float32 inputs")
    parser.add_argument(
        "--samples",
        type=arguments.count,
        help="default: 2^22 in float32, 4096 in float64; fewer for your own",
    )


def report(args: argparse.Namespace) -> reports.Outcome:
    named = [*args.activations, *args.activation] or list(VARIANTS.values())
    variants = named + [t for t in TRIALS if t.activation in {each.activation for each in named}]
    dtypes = arguments.chosen_dtypes(args, list(FLOATS.values()))
    require("scipy", extra="audit")
    if args.plot:
        plot(named, dtypes[0] if args.dtype else FLOAT32, args.device, args.plot)
    subject = Subject(args.library, args.device)
    checks = [
        (check_of(variant, dtype, direction == "backward"), _inputs(args, variant, dtype))
        for variant in variants
        for dtype in dtypes
        for direction in args.direction
    ]
    findings = []
    total = sum(inputs.blocks for _, inputs in checks)
    with tqdm(total=total, unit="block", leave=False, disable=None) as bar:
        for check, inputs in checks:
            bar.set_description(f"{check.variant.name} {check.dtype}")
            findings.append(measure(check, subject, inputs, bar.update))

    facts = reports.machine(args.device, ["scipy", "mpmath", "torch"])
    rows = list(map(asdict, findings))
    passed = sum(finding.passed for finding in findings)
    notes = [
        f"{each.activation}, {each.dtype}, {each.direction}: {note}"
        for each in findings
        for note in each.notes
    ]
    verdict = f"{args.library}: {passed} of {len(findings)} within the bounds"
    parts = [reports.describe(facts), _table(findings), "\n".join(notes), verdict]
    content = {"library": args.library, "machine": facts, "rows": rows}
    text = reports.to_json("audit", content) if args.json else "\n\n".join(filter(None, parts))
    return reports.Outcome(text, rows, passed == len(findings))


def run(args: argparse.Namespace) -> int:
    return reports.show(report(args))


def _inputs(args: argparse.Namespace, variant: Variant, dtype: DType) -> Inputs:
    if variant.record:
        return inputs_for(dtype, args.samples, exhaustive=args.exhaustive)
    if args.exhaustive:
        raise ValueError(f"{variant.name} is judged by mpmath, too slowly for --exhaustive")
    return sampled(dtype, args.samples or (512 if dtype is FLOAT64 else 2048))


def _table(findings: list[Finding]) -> str:
    header = ["activation", "dtype", "direction", "inputs", "max ULP", "bound", "at x"]
    header += ["NaN, inf", "position", "bits vs CPU", ""]
    rows = [
        [
            each.activation,
            each.dtype,
            each.direction,
            each.inputs,
            f"{each.max_ulp:.4g}",
            f"{each.bound:.4g}",
            f"{each.worst_input:.17g}" if each.dtype == "float64" else f"{each.worst_input:.9g}",
            f"wrong at {each.wrong_special_values}" if each.wrong_special_values else "right",
            "matters" if each.depends_on_position else "no effect",
            f"{each.differences_from_cpu} differ",
            "ok" if each.passed else "FAILED",
        ]
        for each in findings
    ]
    if findings[0].differences_from_cpu is None:
        for row in (header, *rows):
            del row[-2]
    return reports.table(header, rows)
