"""The `tb-layerstats` command.

A subcommand is two functions: one adds its arguments, the other runs it and returns the exit
status. `ValueError` and `OSError` are the user's to fix, and are printed without a traceback.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from tb_layerstats import __version__
from tb_layerstats.cli import compare, export, run, signals, user_code
from tb_layerstats.cli.terminal import answer, progress_line, tell, warnings_told
from tb_layerstats.comparison.differences import differences
from tb_layerstats.comparison.pair import Pair
from tb_layerstats.diagnosis import Diagnosis, Finding, format_findings
from tb_layerstats.diagnosis.finding import format_gaps
from tb_layerstats.replay import movie
from tb_layerstats.replay.names import VIEWS, parse_views
from tb_layerstats.storage.damage import Flaw
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_runs, only_run
from tb_layerstats.storage.output_file import checked_output, replacing
from tb_layerstats.storage.subset import Subset
from tb_layerstats.words import counted, listed, printable

CLEAN, FINDINGS, ERROR, INTERRUPTED = 0, 1, 2, 130
_PICTURES = (".png", ".pdf", ".svg")
_LOGDIR = "a run's log_dir, or a folder of runs"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):  # A name that the terminal cannot encode is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.handler(args))
    except (ValueError, OSError) as error:
        tell(f"error: {error}")
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python's own status would be 1, which here means findings.
        traceback.print_exc()
    return ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tb-layerstats", description="Record a training program, and work with its logs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary, add_arguments, handler in (
        ("run", "record what a command trains, without an edit", run.add_arguments, _run),
        ("check", "say which layers are in trouble, and what to try", _check_arguments, _check),
        ("compare", "say where one run parts from another", _compare_arguments, _compare),
        ("report", "write the findings and figures to one file", _report_arguments, _report),
        ("export", "write the recorded numbers to one file", _export_arguments, _export),
        ("replay", "animate a run that has snapshots", _replay_arguments, _replay),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_arguments(command)
        command.set_defaults(handler=handler)
    return parser


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help=_LOGDIR)
    parser.add_argument("--json", action="store_true", help="print a JSON list of findings")
    hints = "add what is often but not always wrong. Hints never change the exit status"
    parser.add_argument("--hints", action="store_true", help=hints)
    parser.epilog = "Exit status: 0 with no findings, 1 with findings, 2 on an error."


def _compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="the log_dir of the run that worked")
    parser.add_argument("other", metavar="OTHER", help="the log_dir of the run in question")
    parser.add_argument("--json", action="store_true", help="print a JSON list of differences")
    parser.epilog = (
        "Exit status: 0 if they differ only as two seeds do, 1 if by more, 2 on an error."
    )


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help=_LOGDIR)
    _add_output(parser, ".html for a self-contained page; .pdf, .svg or .png for print")


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help=_LOGDIR)
    _add_output(parser, ".csv or .json for every number; .h5 for deep-bottleneck's layout")
    trace = "write every step's loss, gradient norm and rate, in place of the measurements"
    parser.add_argument("--trace", action="store_true", help=trace)
    for name, what in (
        ("runs", "runs, or folders above them"),
        ("layers", "layers or tensors, as include= matches them; '' is the whole model"),
        ("statistics", "statistics"),
    ):
        text = f"write only these {what}. Glob patterns work, in quotes"
        parser.add_argument(f"--{name}", metavar="PATTERN", nargs="+", action="extend", help=text)


def _replay_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logdir", metavar="LOGDIR", help="the log_dir of a run trained with snapshots=True")
    views = f"one of {', '.join(VIEWS)}; as VIEW:NAME for a layer or metric. Repeat it for several"
    add("--view", dest="views", metavar="VIEW", action="append", required=True, help=views)
    _add_output(parser, ".gif, or .mp4 with ffmpeg; .png, .pdf or .svg for one step")
    add("--step", type=int, help="the step of a still picture (default: the last)")
    add("--columns", type=int, help="views in a row")
    add("--fps", type=float, default=10, help="frames a second (default: 10)")
    add("--dpi", type=float, default=100, help="pixels an inch; a view is 4 wide (default: 100)")
    add("--data", metavar="FILE.npz", help="arrays x and y to use in place of the run's probe")
    custom = "a .py file or module to import, which defines your own layers, losses and metrics"
    add("--custom-objects", metavar="FILE", help=custom)
    model = "a function that builds the model, in a .py file or module to import"
    add("--model", metavar="FILE:FUNCTION", help=model)


def _add_output(parser: argparse.ArgumentParser, formats: str) -> None:
    text = f"the file to write. Its suffix sets the format: {formats}"
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help=text)


def _run(args: argparse.Namespace) -> int:
    outcome = run.execute(args)
    status = outcome.status or 0
    if outcome.was_signalled or (status < 0 and not args.steps):
        signals.die_of(-status)
    if not args.steps:
        return status
    verdict = CLEAN
    if outcome.directories:
        verdict = _diagnose(_told(outcome.histories()), above=outcome.working_directories)
    if outcome.status is None and outcome.entries:
        run.tell(run.BEYOND_FEW_STEPS)
    return ERROR if status or not outcome.entries else verdict


def _check(args: argparse.Namespace) -> int:
    above = Path(args.logdir).absolute().parents  # Training may have run in one of these.
    return _diagnose(_load(args.logdir), args.hints, args.json, above)


def _diagnose(
    histories: Iterator[History],
    hints: bool = False,
    as_json: bool = False,
    above: Sequence[Path] = (),
) -> int:
    entries: list[Finding] = []
    gaps: dict[tuple[Finding, ...], list[str]] = {}
    flawed: dict[Flaw, list[str]] = {}
    runs = records = 0
    for history in histories:
        diagnosis = Diagnosis(history)
        entries += diagnosis.findings
        entries += diagnosis.hints + diagnosis.not_checked if hints else []
        if unnamed := tuple(dataclasses.replace(each, run="") for each in diagnosis.not_checked):
            gaps.setdefault(unnamed, []).append(history.run)
        if history.flaw:
            flawed.setdefault(history.flaw, []).append(history.run)
        runs, records = runs + bool(history.records), records + len(history.records)
    count = sum(entry.severity in ("error", "warning") for entry in entries)
    unchecked = [
        format_gaps(own, "not checked" + f" in {listed(names, 5)}" * (runs > 1))
        for own, names in gaps.items()
    ]
    if as_json:
        answer(json.dumps([dataclasses.asdict(entry) for entry in entries], indent=2))
        # Programs take each entry of the list for a finding, unless they asked for more.
        for text in [] if hints else unchecked:
            tell(text)
        return FINDINGS if count else CLEAN
    shown = [entry for entry in entries if entry.severity != "not checked"]
    scope = f"{counted(runs, 'run')} ({counted(records, 'measurement')})"
    scope = f"what could be read of {scope}" if flawed else scope
    total = f"{counted(count, 'finding') if count else 'No findings'} in {scope}."
    for flaw, names in flawed.items():
        whose = "" if names == ["."] else f" of {listed(names, 5)}"
        total = f"{printable(f'The log{whose} {flaw.value}.')} {total}"
    parts = [format_findings(shown, above), *unchecked, total] if shown else [total, *unchecked]
    answer("\n\n".join(parts))
    return FINDINGS if count else CLEAN


def _compare(args: argparse.Namespace) -> int:
    pair = Pair(*(only_run(logdir, list(_load(logdir))) for logdir in (args.base, args.other)))
    found = differences(pair)
    if args.json:
        answer(json.dumps([dataclasses.asdict(difference) for difference in found], indent=2))
    else:
        answer(compare.in_text(pair, found, args.base, args.other))
    return FINDINGS if found else CLEAN


def _report(args: argparse.Namespace) -> int:
    from tb_layerstats.reporting import document  # The other commands need no matplotlib.

    output = checked_output(args.output, document.SUFFIXES)
    logged: dict[str, bytes] = {}
    report = document.Report(args.logdir, list(_load(args.logdir, logged)), logged)
    with progress_line("Writing") as advance:
        report.save(output, progress=advance)
    tell(f"wrote {output}")
    return CLEAN


def _export(args: argparse.Namespace) -> int:
    writers = export.writers(args.trace)
    output = checked_output(args.output, writers)
    if output.suffix.lower() == ".h5" and (args.layers or args.statistics):
        raise ValueError(
            "The layout of an .h5 file is fixed. Leave out --layers and --statistics, or export "
            "to .csv or .json."
        )
    subset = Subset(args.runs, args.layers, args.statistics, args.trace, spelling="--{} ")
    place = [0, 1]  # The number of the run that is being written, and of all runs.

    def begin_run(number: int, total: int) -> None:
        place[:] = number, total

    runs = _told(subset.stream(args.logdir, begin_run))
    with replacing(output) as partial, progress_line("Writing") as advance:
        write = writers[output.suffix.lower()]
        write(runs, partial, lambda share: advance((place[0] - 1 + share) / place[1]))
    tell(f"wrote {output}")
    return CLEAN


def _replay(args: argparse.Namespace) -> int:
    """Whatever can be checked without TensorFlow comes first: it takes seconds to load."""
    parse_views(args.views)
    output = checked_output(args.output, (*movie.SUFFIXES, *_PICTURES))
    still = output.suffix.lower() in _PICTURES
    if args.step is not None and not still:
        raise ValueError(f"--step draws one picture: end the name in {', '.join(_PICTURES)}.")
    movie.check_rates(args.fps, args.dpi)
    if not still:
        movie.check_target(output)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    installed = filter(importlib.util.find_spec, ("tensorflow", "jax", "torch"))
    os.environ.setdefault("KERAS_BACKEND", next(installed, "tensorflow"))
    with warnings_told():
        replay = user_code.open_replay(args.logdir, args.model, args.custom_objects, args.data)
        tell(f"found {counted(len(replay.steps), 'snapshot')}, up to step {replay.steps[-1]:,}")
        if still:
            figure = replay.draw(args.views, args.step, columns=args.columns)
            with replacing(output) as partial:
                figure.savefig(partial, dpi=args.dpi)
        else:
            with progress_line("Drawing", at_once=True) as advance:
                settings = {"columns": args.columns, "fps": args.fps, "dpi": args.dpi}
                replay.animate(args.views, output, progress=advance, **settings)
    tell(f"wrote {output}")
    return CLEAN


def _load(logdir: str, logged: dict[str, bytes] | None = None) -> Iterator[History]:
    def with_progress() -> Iterator[History]:
        with progress_line("Reading") as advance:
            yield from load_runs(logdir, lambda done, total: advance(done / total), logged)

    return _told(with_progress())


def _told(runs: Iterator[History]) -> Iterator[History]:
    """Passes the runs on, and then warns of what could not be read."""
    notices = []
    for history in runs:
        notices += [f"warning: {history.run}: {notice}" for notice in history.notices]
        yield history
    for notice in notices:
        tell(notice)
