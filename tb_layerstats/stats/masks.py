"""Tells the −inf with which a mask hides logits from the −inf of an overflow."""

import math

import numpy as np

from tb_layerstats.stats.moments import Moments

_LARGE = 2e4
"""Where values overflow, even in float16, others near them are larger than this."""
_FILLERS = (*(-(10.0**power) for power in range(5, 39)), float(np.finfo(np.float32).min))
"""A second mask may use one of these in place of −inf."""


def masked(moments: Moments) -> float:
    """The count of −inf if the values look like masked ones, and otherwise NaN."""
    if not 0 < moments.minus_inf == moments.nonfinite:
        return math.nan
    is_filler = any(math.isclose(moments.low, each, rel_tol=1e-7) for each in _FILLERS)
    is_modest = moments.high < _LARGE and (moments.low > -_LARGE or is_filler)
    return moments.minus_inf if is_modest else math.nan
