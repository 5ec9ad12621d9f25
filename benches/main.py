"""Times the CPU plugin against TensorFlow's own CPU device and XLA, and prints the result as Markdown."""

import argparse
import functools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import chart
import first_set
import report
import second_set
from case import Case, Kind
from contender import Contender, Failure
from limits import Machine
from timing import PLUGIN, TENSORFLOW, XLA, Result, compare

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = Path(os.environ.get("TFPLUG_BUILD", ROOT / "target/release"), "libtfplug_cpu.so")
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
SETS = {"first": first_set.cases, "second": second_set.cases}
CONTENDERS = {TENSORFLOW: (None, False), XLA: (None, True), PLUGIN: (LIBRARY, False)}
# The machine's peak rates are measured this often.
ROWS_PER_SAMPLE = 80


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    names = SETS if options.update or options.set == "both" else [options.set or "first"]
    cases = [replace(case, group=name) for name in names for case in SETS[name]()]
    return [case for case in cases if any(re.search(it, case.title) for it in options.patterns or [""])]


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("patterns", nargs="*", type=re.compile, help="run only the rows that match one")
    parser.add_argument("--list", action="store_true", help="print the names that patterns are matched with")
    parser.add_argument("--set", choices=[*SETS, "both"], help="the rows to choose from (first)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender on each row (7)")
    parser.add_argument("--quick", action="store_true", help="print one line a row, without limits")
    parser.add_argument("--without", action="append", choices=CONTENDERS, default=[], help="leave one out")
    parser.add_argument("--update", action="store_true", help="run both sets; rewrite the docs and the chart")
    options = parser.parse_args()
    if options.update and (options.patterns or options.set or options.quick or options.without):
        parser.error("--update records every row and contender, so it takes no filter")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if TENSORFLOW in options.without and not options.quick:
        parser.error(f"--without {TENSORFLOW} needs --quick")
    cases = chosen_cases(options)
    if not cases:
        parser.error("no row matches; --list shows them")
    if not (options.list or PLUGIN in options.without or LIBRARY.is_file()):
        parser.error(f"{LIBRARY} is missing: build it, or set TFPLUG_BUILD")
    return options, cases


def run(cases: list[Case], options: argparse.Namespace) -> Iterator[Result]:
    """The results of the rows that pass."""
    contenders: dict[str, Contender] = {}
    reusable = False
    for index, case in enumerate(cases):
        # A model gets new processes, in which its first step and its memory can be measured.
        if not reusable or case.kind == Kind.MODEL:
            for contender in contenders.values():
                contender.close()
            chosen = [name for name in CONTENDERS if name not in options.without]
            rows = functools.partial(chosen_cases, options)
            contenders = {name: Contender(rows, *CONTENDERS[name]) for name in chosen}
        try:
            result = compare(case, index, contenders, options.rounds, limit=not options.quick)
        except Failure as error:
            reusable = False
            print(f"FAILED {case.title}: {error}", file=sys.stderr)
        else:
            reusable = case.kind != Kind.MODEL
            print(report.line(result), file=sys.stdout if options.quick else sys.stderr, flush=True)
            yield result


def main() -> int:
    options, cases = parse()
    if options.list:
        print("\n".join(case.title for case in cases))
        return 0
    results: list[Result] = []
    rates = []
    for result in run(cases, options):
        if len(results) % ROWS_PER_SAMPLE == 0 and not options.quick:
            rates.append(Machine.measure())
        results.append(result)
    passed = len(results) == len(cases)
    if results and not options.quick:
        text = report.markdown(results, Machine.best([*rates, Machine.measure()]))
        print(text, end="")
        if options.update and passed:
            PAGE.write_text(f"{PAGE.read_text().partition(report.MARKER)[0]}{report.MARKER}\n\n{text}")
            CHART.write_text(chart.svg(results))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
