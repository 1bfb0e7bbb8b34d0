"""Measure error against independent references. Exits with 1 if a bound is broken."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from tqdm import tqdm

from nonlin import reports
from nonlin.catalog import VARIANTS
from nonlin.dtypes import FLOAT32, FLOATS
from nonlin.extras import require
from nonlin.tools.audit.error_plot import plot
from nonlin.tools.audit.errors import Check
from nonlin.tools.audit.inputs import inputs_for
from nonlin.tools.audit.measure import Finding, measure
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, ("forward", "backward"), "the curves and errors")
    parser.add_argument("--library", choices=("nonlin", "torch"), default="nonlin")
    parser.add_argument("--exhaustive", action="store_true", help="all 2^32 float32 inputs")
    parser.add_argument(
        "--samples", type=arguments.count, help="default: 2^22 in float32, 4096 in float64"
    )


def run(args: argparse.Namespace) -> int:
    variants = [*args.activations, *args.activation] or list(VARIANTS.values())
    dtypes = arguments.chosen_dtypes(args, list(FLOATS.values()))
    require("scipy", extra="audit")
    if args.plot:
        plot(variants, dtypes[0] if args.dtype else FLOAT32, args.device, args.plot)
    subject = Subject(args.library, args.device)
    inputs = {each: inputs_for(each, args.samples, exhaustive=args.exhaustive) for each in dtypes}
    checks = [
        Check(variant, dtype, direction == "backward")
        for variant in variants
        for dtype in dtypes
        for direction in args.direction
    ]
    findings = []
    total = sum(inputs[check.dtype].blocks for check in checks)
    with tqdm(total=total, unit="block", leave=False, disable=None) as bar:
        for check in checks:
            bar.set_description(f"{check.variant.name} {check.dtype}")
            findings.append(measure(check, subject, inputs[check.dtype], bar.update))

    facts = reports.machine(args.device, ["scipy", "mpmath", "torch"])
    failed = sum(not finding.passed for finding in findings)
    if args.json:
        rows = [{**asdict(finding), "passed": finding.passed} for finding in findings]
        print(reports.to_json("audit", {"library": args.library, "machine": facts, "rows": rows}))
    else:
        print(reports.describe(facts), _table(findings), sep="\n\n")
        print(f"\n{args.library}: {len(findings) - failed} of {len(findings)} within the bounds")
    return 1 if failed else 0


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
