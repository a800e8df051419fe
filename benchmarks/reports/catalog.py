"""What a program is, and where the programs are."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

FRAMEWORKS = ("torch", "keras")


@dataclass(frozen=True)
class Run:
    """What a program is given. Without a directory, it has no line of the product's."""

    seed: int
    log_dir: Path | None


@dataclass(frozen=True)
class Program:
    """A function that trains a model and returns its error. A healthy one has no source."""

    function: Callable
    source: str = ""
    causes: frozenset[str] = frozenset()

    @property
    def name(self):
        return self.function.__name__

    @property
    def variants(self):
        return ("broken", "twin") if self.source else ("healthy",)

    def train(self, run, variant):
        return self.function(run, fixed=variant == "twin") if self.source else self.function(run)


def report(source, *causes):
    """Marks `function(run, fixed)` as a report. `causes` are the rules that would name it."""
    return lambda function: Program(function, source, frozenset(causes))


def healthy(function):
    return Program(function)


def load(framework):
    package = importlib.import_module(f"{__package__}.development")
    modules = [
        importlib.import_module(f"{package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(package.__path__)
        if module.name.startswith(f"{framework}_")
    ]
    return [p for module in modules for p in vars(module).values() if isinstance(p, Program)]
