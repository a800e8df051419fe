"""I(X;T) and I(T;Y) of a layer's output on the probe, where they can be estimated."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tb_layerstats.core.calls import Output
from tb_layerstats.core.examples import EXAMPLES_PER_CLASS
from tb_layerstats.core.jobs import Jobs
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.options import Estimator
from tb_layerstats.estimators import Adaptive, Binning, Kernel
from tb_layerstats.stats.information import adaptive, entropy
from tb_layerstats.stats.labels import UNKNOWN
from tb_layerstats.stats.neighbours import STRIP

AT_CEILING = 0.99
_STACK_BYTES = 1 << 19
"""Layers of one shape share a job, until they fill this much of the processor's cache."""
_MOST_SHAPES = 8


class Estimate(NamedTuple):
    statistics: dict[str, float]
    note: str = ""
    """A sentence for the user on why I(T;Y) is absent."""


class InformationJobs:
    """Takes the outputs' matrices in forward order, and adds their estimates to a measurement."""

    def __init__(
        self, out: Measurement, jobs: Jobs, estimator: Estimator, labels: np.ndarray | None
    ) -> None:
        self._out, self._jobs, self._estimator, self._labels = out, jobs, estimator, labels
        self._latest: tuple[list[Output], np.ndarray] | None = None
        self._stacks: dict[Hashable, list[tuple[list[Output], np.ndarray]]] = {}

    def add(self, outputs: list[Output], matrix: np.ndarray) -> None:
        # A reshaping layer has the same values as the one before, and shares its estimate.
        if self._latest and _are_equal(self._latest[1], matrix):
            self._latest[0].extend(outputs)
        else:
            self._stack_latest()
            self._latest = list(outputs), matrix

    def finish(self) -> None:
        self._stack_latest()
        for kind in list(self._stacks):
            self._start(kind)

    def _stack_latest(self) -> None:
        if latest := self._latest:
            self._latest, matrix = None, latest[1]
            stack = self._stacks.setdefault(kind := (matrix.shape, matrix.dtype), [])
            stack.append(latest)
            is_full = (len(stack) + 1) * _working_bytes(matrix) > _STACK_BYTES
            if is_full or type(self._estimator) is not Adaptive:
                self._start(kind)
            elif len(self._stacks) > _MOST_SHAPES:
                self._start(next(iter(self._stacks)))

    def _start(self, kind: Hashable) -> None:
        sharing, matrices = zip(*self._stacks.pop(kind), strict=True)
        stack = np.stack(matrices) if len(matrices) > 1 else matrices[0][None]
        out, part = self._out, f"the estimator {estimator_name(self._estimator)}"
        compute = functools.partial(estimate, self._estimator, stack, self._labels)

        def take(results: list[Estimate]) -> None:
            for outputs, result in zip(sharing, results, strict=True):
                if result.note:
                    out.note(result.note)
                for output in outputs:
                    out.add(output.describe(), result.statistics)

        if is_built_in(self._estimator):
            self._jobs.start(part, compute, take, len(stack) * _working_bytes(stack[0]))
        else:  # The user's code stays on this thread, whose random streams are private.
            with out.faults.guard(part):
                take(compute())


def _working_bytes(matrix: np.ndarray) -> int:
    """Even for a narrow layer, an estimator works through strips of all pairs of examples."""
    return max(matrix.nbytes, 4 * min(STRIP, len(matrix)) * len(matrix))


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or one.item(-1) != other.item(-1):
        return False
    return np.array_equal(one[-1], other[-1]) and np.array_equal(one, other)


def estimate(estimator: Estimator, stack: np.ndarray, labels: np.ndarray | None) -> list[Estimate]:
    """Gives an estimate for each matrix in the stack.

    It uses the examples whose row is finite, and gives nothing if that is under half of them.
    I(T;Y) uses only those of them whose label is known.
    """
    offered = stack.shape[1]
    if not np.isfinite(stack).all():
        if len(stack) > 1:
            return [estimate(estimator, matrix[None], labels)[0] for matrix in stack]
        finite = np.isfinite(stack[0]).all(axis=1)
        stack, labels = stack[:, finite], None if labels is None else labels[finite]
    if stack.shape[1] < max(offered / 2, 2):
        return [Estimate({})] * len(stack)
    if labels is not None and not (known := labels != UNKNOWN).all():
        labelled = estimate(estimator, stack[:, known], labels[known])
        return list(map(_with_labels, estimate(estimator, stack, None), labelled))
    note = ""
    if labels is not None and isinstance(estimator, Adaptive):
        needed = EXAMPLES_PER_CLASS * np.count_nonzero(np.bincount(labels))
        if len(labels) < needed:
            note = (
                f"I(T;Y) is absent: it needs {EXAMPLES_PER_CLASS} probe examples a class. "
                f"Set probe_size={needed} or more, and pass that many in data=."
            )
            labels = None
    stack = stack.view()
    stack.flags.writeable = False
    y = np.zeros(stack.shape[1], np.intp) if labels is None else labels
    if type(estimator) is Adaptive and len(stack) > 1:
        pairs = adaptive(stack, np.unique(y, return_inverse=True)[1], estimator.noise).tolist()
    else:
        pairs = [estimator(matrix, y.copy()) for matrix in stack]
    ceilings, estimates = (math.log2(len(y)), entropy(y)), []
    for info_xt, info_ty in pairs:
        statistics = _with_ceiling("info_xt", info_xt, ceilings[0])
        if labels is not None:
            statistics |= _with_ceiling("info_ty", info_ty, ceilings[1])
        estimates.append(Estimate(statistics, note))
    return estimates


def _with_labels(of_all: Estimate, labelled: Estimate) -> Estimate:
    of_labels = {k: v for k, v in labelled.statistics.items() if k.startswith("info_ty")}
    return Estimate(of_all.statistics | of_labels, labelled.note)


def is_built_in(estimator: Estimator) -> bool:
    return type(estimator) in (Adaptive, Binning, Kernel)


def estimator_name(estimator: Estimator) -> str:
    if type(estimator).__repr__ is object.__repr__:
        return type(estimator).__name__
    return str(getattr(estimator, "__name__", None) or repr(estimator))[:200]


def _with_ceiling(name: str, value: float | None, ceiling: float) -> dict[str, float]:
    if value is None or not math.isfinite(value):
        return {}
    return {name: float(value), f"{name}_at_ceiling": float(value >= AT_CEILING * ceiling > 0)}
