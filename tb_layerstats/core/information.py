"""I(X;T) and I(T;Y) of a layer's output on the probe, where they can be estimated."""

import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.core.examples import EXAMPLES_PER_CLASS
from tb_layerstats.core.options import Estimator
from tb_layerstats.estimators import Adaptive, Binning, Kernel
from tb_layerstats.stats.information import entropy
from tb_layerstats.stats.labels import UNKNOWN

AT_CEILING = 0.99


class Estimate(NamedTuple):
    statistics: dict[str, float]
    note: str = ""
    """A sentence for the user on why I(T;Y) is absent."""


def estimate(estimator: Estimator, matrix: np.ndarray, labels: np.ndarray | None) -> Estimate:
    """Uses the examples whose row is finite, and gives nothing if that is under half of them.

    I(T;Y) uses only those of them whose label is known.
    """
    finite = np.isfinite(matrix).all(axis=1)
    if not finite.all():
        matrix, labels = matrix[finite], None if labels is None else labels[finite]
    if len(matrix) < max(len(finite) / 2, 2):
        return Estimate({})
    if labels is not None and not (known := labels != UNKNOWN).all():
        labelled = estimate(estimator, matrix[known], labels[known])
        of_labels = {k: v for k, v in labelled.statistics.items() if k.startswith("info_ty")}
        return Estimate(estimate(estimator, matrix, None).statistics | of_labels, labelled.note)
    note = ""
    if labels is not None and isinstance(estimator, Adaptive):
        needed = EXAMPLES_PER_CLASS * np.count_nonzero(np.bincount(labels))
        if len(labels) < needed:
            note = (
                f"I(T;Y) is absent: it needs {EXAMPLES_PER_CLASS} probe examples a class. "
                f"Set probe_size={needed} or more, and pass that many in data=."
            )
            labels = None
    matrix = matrix.view()
    matrix.flags.writeable = False
    info_xt, info_ty = estimator(
        matrix, np.zeros(len(matrix), np.intp) if labels is None else labels.copy()
    )
    statistics = _with_ceiling("info_xt", info_xt, math.log2(len(matrix)))
    if labels is not None:
        statistics |= _with_ceiling("info_ty", info_ty, entropy(labels))
    return Estimate(statistics, note)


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
