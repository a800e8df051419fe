"""Trains one variant of a program, and judges its log."""

import contextlib
import importlib
import io
import shutil
import warnings

import tb_layerstats as ls
from benchmarks.reports.catalog import Run


@contextlib.contextmanager
def _silence():
    """The product would announce the same findings, and the frameworks warn of some of the bugs."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def train(framework, program, variant, seed, log_dir=None):
    """Returns the program's own error."""
    importlib.import_module(f"{__package__}.{framework}_parts").prepare(seed)
    with _silence():
        return float(program.train(Run(seed, log_dir), variant))


def findings(framework, program, variant, seed, logs, rejudge, auto):
    log_dir = (
        logs / (f"{framework}-auto" if auto else framework) / f"{program.name}-{variant}-{seed}"
    )
    if not rejudge:
        # An old run must not be resumed, nor an interrupted one be taken for a whole one.
        unfinished = log_dir.with_suffix(".unfinished")
        for directory in log_dir, unfinished:
            shutil.rmtree(directory, ignore_errors=True)
        unfinished.mkdir(parents=True)
        with _silence(), contextlib.ExitStack() as stack:
            if auto:
                stack.callback(ls.auto(unfinished).close)
            train(framework, program, variant, seed, None if auto else unfinished)
        unfinished.rename(log_dir)
    elif not log_dir.is_dir():
        raise FileNotFoundError(f"{log_dir} holds no run. Train it without --rejudge.")
    return ls.diagnose(log_dir) if any(log_dir.iterdir()) else []
