"""Trains reported bugs, their mended twins and healthy programs, and scores the diagnosis.

The exit status is 1 if a run raises an error, or if a program fails the check of --plain.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.reports import catalog, errors, marks, runs

FINDING, CAUSE = "Broken runs with any finding", "Broken runs with the cause named"
ALARM = {"twin": "Twin runs with a finding", "healthy": "Healthy runs with a finding"}
LINE = {verdict: f"Named causes whose line is {verdict}" for verdict in marks.VERDICTS}
CRASH = "raised an error"


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reports", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="the programs' function names; default: all")
    add("--framework", choices=catalog.FRAMEWORKS, help="default: both")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--logs", type=Path, help="keep the runs in this folder")
    add("--auto", action="store_true", help="train under ls.auto, with no line of the product's")
    add("--broken", action="store_true", help="leave out the twins and the healthy programs")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--rejudge", action="store_true", help="diagnose the runs in --logs again")
    mode.add_argument(
        "--plain", action="store_true", help="check the programs, without the product"
    )
    args = parser.parse_args()
    if args.rejudge and not args.logs:
        parser.error("--rejudge needs --logs")
    programs = [
        (framework, program)
        for framework in ([args.framework] if args.framework else catalog.FRAMEWORKS)
        for program in catalog.load(framework)
        if not args.names or program.name in args.names
    ]
    if unknown := set(args.names) - {program.name for _, program in programs}:
        parser.error(f"no such program in this framework: {', '.join(sorted(unknown))}")
    return args, programs


def check(programs, seeds):
    print("| Program | Error when broken | Error when sound | Check |\n|---|---|---|---|")
    passed = 0
    for framework, program in programs:
        *broken, sound = (
            [runs.train(framework, program, variant, seed) for seed in seeds]
            for variant in program.variants
        )
        broken = broken[0] if broken else []
        good = all(map(errors.learns, sound)) and all(map(errors.fails, broken, sound))
        passed += good
        cells = " | ".join(", ".join(f"{e:.3g}" for e in row) for row in (broken, sound))
        print(f"| {framework} {program.name} | {cells} | {'ok' if good else 'FAILS'} |", flush=True)
    print(f"\n{passed} of {len(programs)} programs behave as described.")
    return passed == len(programs)


def attempt(*arguments):
    try:
        return [(each.rule, each.source) for each in runs.findings(*arguments)]
    except Exception:
        traceback.print_exc()
        return [(CRASH, "")]


def describe(outcomes):
    counts = Counter(" + ".join(sorted(dict(found))) or "nothing" for found in outcomes)
    return ", ".join(text if len(counts) == 1 else f"{text} ({n})" for text, n in counts.items())


def figures(program, variant, rules):
    """An error counts against the product: as a miss if the run is broken, else as an alarm."""
    if variant == "broken":
        return {FINDING: bool(rules - {CRASH}), CAUSE: bool(rules & program.causes)}
    return {ALARM[variant]: bool(rules)}


def line_of(program, found):
    """The source of the first finding that names the cause, and the verdict on it."""
    source = next((source for rule, source in found if rule in program.causes), None)
    return None if source is None else (source, marks.judge(program.function, source))


def measure(programs, args, logs):
    print("| Program | Cause | Found when broken | Line | Found when sound |")
    print("|---|---|---|---|---|")
    tally, crashed = defaultdict(list), False
    for framework, program in programs:
        if args.broken and not program.source:
            continue
        cells, lines = defaultdict(str), {}
        for variant in ["broken"] if args.broken else program.variants:
            outcomes = [
                attempt(framework, program, variant, seed, logs, args.rejudge, args.auto)
                for seed in args.seeds
            ]
            cells["broken" if variant == "broken" else "sound"] = describe(outcomes)
            for found in outcomes:
                rules = set(dict(found))
                crashed |= CRASH in rules
                hits = figures(program, variant, rules)
                if variant == "broken" and (line := line_of(program, found)):
                    lines[f"{Path(line[0]).name} {line[1]}".strip()] = None
                    hits |= {figure: verdict == line[1] for verdict, figure in LINE.items()}
                for figure, hit in hits.items():
                    tally[figure, framework].append(hit)
                    tally[figure, "both"].append(hit)
        causes = " or ".join(sorted(program.causes)) or ("no rule" if program.source else "healthy")
        row = causes, cells["broken"], ", ".join(lines), cells["sound"]
        print(f"| {framework} {program.name} | {' | '.join(row)} |", flush=True)
    print("\n| Figure | PyTorch | Keras | Both |\n|---|---|---|---|")
    for figure in FINDING, CAUSE, *LINE.values(), *ALARM.values():
        columns = [tally[figure, name] for name in (*catalog.FRAMEWORKS, "both")]
        shares = [f"{sum(c)} of {len(c)} ({sum(c) / len(c):.0%})" if c else "" for c in columns]
        print(f"| {figure} | {' | '.join(shares)} |")
    return not crashed


def main():
    # The models are so small that more threads only slow them down.
    for name in "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS":
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    args, programs = parse()
    if args.plain:
        return check(programs, args.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        return measure(programs, args, args.logs or Path(scratch))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
