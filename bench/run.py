#!/usr/bin/env python3
"""Runs drover's benchmarks, and prints the tables of docs/performance.md. It needs root, and Python 3.11.

If `nomad` is on the PATH, it is measured too, in the cases that both can run. Progress goes to standard error.
The exit code is 1 if a case fails, or if a figure is over its limit.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report
from cases import CASES, TABLES, Case, Nomad
from report import Result
from rig import Figure

BENCH = Path(__file__).resolve().parent
PAGE = BENCH.parent / "docs/performance.md"
# Whatever a run starts can reach no network, and ends with the run. The shell is process 1, and reaps orphans.
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
INIT = ["sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]
LOG_LINES_SHOWN = 10


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_once(case: Case, binary: str, is_nomad: bool, quick: bool) -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="drover-bench-") as dir:
        Path(dir).chmod(0o755)
        order = {"case": case.name, "binary": binary, "is_nomad": is_nomad, "quick": quick, "dir": dir}
        worker = [sys.executable, str(BENCH / "worker.py"), json.dumps(order)]
        try:
            output = subprocess.check_output([*NAMESPACES, *INIT, *worker] if case.is_isolated else worker)
        except subprocess.CalledProcessError:
            for log in Path(dir).glob("*/*.log"):
                progress("\n".join([f"--- {log.name}", *log.read_text().splitlines()[-LOG_LINES_SHOWN:]]))
            raise
    return [Figure(*fields) for fields in json.loads(output)]


def measure(case: Case, binary: str, is_nomad: bool, quick: bool) -> list[Figure]:
    """Each figure's median over the case's runs, or no figures if a run fails."""
    program = "Nomad" if is_nomad else "drover"
    began = time.monotonic()
    count = case.nomad_runs if is_nomad else case.runs
    try:
        runs = [run_once(case, binary, is_nomad, quick) for _ in range(1 if quick else count)]
    except subprocess.CalledProcessError:
        progress(f"{case.name} failed on {program}")
        return []
    medians = [
        samples[0]._replace(value=statistics.median(sample.value for sample in samples))
        for samples in zip(*runs, strict=True)
    ]
    progress(f"{case.name} on {program}, in {time.monotonic() - began:.0f} s: {', '.join(map(report.cell, medians))}")
    return medians


def parse_args() -> argparse.Namespace:
    names = ", ".join(case.name + "*" * case.is_slow for case in CASES.values())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{names}. By default, all without a *.")
    parser.add_argument("--binary", type=Path, default=BENCH.parent / "target/release/drover")
    parser.add_argument("--full", action="store_true", help="add the cases with a *, and Nomad's slow ones")
    parser.add_argument("--no-nomad", action="store_true", help="measure drover alone")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--quick", action="store_true", help="tiny sizes and no limits, to try the cases")
    purpose.add_argument("--update", action="store_true", help="write the tables into docs/performance.md")
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not args.binary.is_file():
        parser.error(f"there is no {args.binary}: run `cargo build --release`, or give --binary")
    if os.geteuid() != 0:
        parser.error("each run makes namespaces of its own, which needs root")
    return args


def print_tables(results: dict[str, Result], update: bool) -> None:
    for table in TABLES:
        if not any(case.name in results for case in table.cases):
            continue
        markdown = report.markdown(table, results)
        print(f"## {table.heading}\n\n{markdown}")
        if not update:
            continue
        if missing := [case.name for case in table.cases if case.name not in results and not case.is_slow]:
            progress(f'"{table.heading}" is not updated, since it would lose {", ".join(missing)}')
        else:
            PAGE.write_text(report.replace_table(PAGE.read_text(), table.heading, markdown))


def run_case(case: Case, args: argparse.Namespace, problems: list[str]) -> Result | None:
    """Measures drover and perhaps Nomad, and adds to `problems` whatever fails the command."""
    if missing := [program for program in case.needs if not shutil.which(program)]:
        progress(f"{case.name} is skipped: it needs {' and '.join(missing)}")
        return None
    ours = measure(case, str(args.binary.resolve()), is_nomad=False, quick=args.quick)
    if not ours:
        problems.append(f"{case.name} failed")
        return None
    for figure in [] if args.quick else ours:
        if figure.limit is not None and figure.value > figure.limit:
            problems.append(f"{case.name} is over its limit of {report.number(figure.limit)}: {figure.label}")

    nomad = None if args.no_nomad else shutil.which("nomad")
    compared = {Nomad.ALWAYS, Nomad.WITH_FULL} if args.full else {Nomad.ALWAYS}
    if nomad is None or case.nomad not in compared:
        return Result(ours, [])
    theirs = measure(case, nomad, is_nomad=True, quick=args.quick)
    if not theirs:
        problems.append(f"{case.name} failed on Nomad")
    return Result(ours, theirs)


def main() -> int:
    args = parse_args()
    cases = [CASES[name] for name in args.cases] or [case for case in CASES.values() if args.full or not case.is_slow]
    results: dict[str, Result] = {}
    problems: list[str] = []
    try:
        for case in cases:
            if result := run_case(case, args, problems):
                results[case.name] = result
    except KeyboardInterrupt:
        problems.append("interrupted: the tables have only the cases that had finished")
    print_tables(results, args.update)
    for problem in problems:
        progress(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
