"""Estimators of mutual information, for `estimator=`.

Each is called as `estimator(activations, labels)` and returns `(info_xt, info_ty)` in bits.
`activations` has a row for each example, and is flattened if need be; `labels` has their classes.
With `labels=None`, `info_ty` is NaN. Any function of that form works too.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tb_layerstats.arguments import number_above, wrong
from tb_layerstats.stats import information

__all__ = ["Adaptive", "Binning", "Kernel"]

MAX_EXAMPLES = 50_000


class _Estimator(ABC):
    def __call__(
        self, activations: ArrayLike, labels: ArrayLike | None = None
    ) -> tuple[float, float]:
        t = np.atleast_1d(np.asarray(activations))
        y = np.zeros(len(t)) if labels is None else np.asarray(labels)
        if not t.size or y.size != len(t):
            raise ValueError(
                "An estimator needs one row of activations and one class label for each example. "
                f"Received shapes {t.shape} and {y.shape}. For one-hot labels, pass their argmax."
            )
        if len(t) > MAX_EXAMPLES:
            raise ValueError(
                f"An estimator takes at most {MAX_EXAMPLES:,} examples, as its time grows with "
                f"their square. Received {len(t):,}. Pass a random subset."
            )
        if not np.isfinite(t).all():
            raise ValueError("The activations hold NaN or Inf. Leave those examples out.")
        classes = np.unique(y.ravel(), return_inverse=True)[1]
        info_xt, info_ty = self._estimate(t.reshape(len(t), -1), classes)
        return float(info_xt), math.nan if labels is None else float(info_ty)

    @abstractmethod
    def _estimate(self, t: np.ndarray, y: np.ndarray) -> tuple[float, float]: ...


@dataclass(frozen=True)
class Adaptive(_Estimator):
    """The default. Scaling, shifting or rotating a layer does not change its estimates.

    I(X;T) is `Kernel`'s under noise whose variance is `noise` times the layer's own. I(T;Y) is
    what a leave-one-out kernel classifier can read, so noise with random labels gives 0.
    """

    noise: float = 0.1

    def __post_init__(self) -> None:
        number_above("noise", self.noise)

    def _estimate(self, t: np.ndarray, y: np.ndarray) -> tuple[float, float]:
        info_xt, info_ty = information.adaptive(t[None], y, self.noise)[0]
        return info_xt, info_ty


@dataclass(frozen=True)
class Binning(_Estimator):
    """The entropy of the symbols floor(t / width), as in Shwartz-Ziv & Tishby 2017."""

    width: float = 0.07

    def __post_init__(self) -> None:
        number_above("width", self.width)

    def _estimate(self, t: np.ndarray, y: np.ndarray) -> tuple[float, float]:
        return information.binning(t, y, self.width)


@dataclass(frozen=True)
class Kernel(_Estimator):
    """Kolchinsky & Tracey's 2017 bounds, under added Gaussian noise of a fixed `variance`."""

    variance: float = 0.1
    bound: str = "upper"

    def __post_init__(self) -> None:
        number_above("variance", self.variance)
        if self.bound not in ("upper", "lower"):
            raise ValueError(wrong("bound", self.bound, '"upper" or "lower"'))

    def _estimate(self, t: np.ndarray, y: np.ndarray) -> tuple[float, float]:
        return information.kernel(t, y, self.variance * (4 if self.bound == "lower" else 1))
