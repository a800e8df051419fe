"""NaN and infinity."""

import numpy as np

from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.record.history import History


def nonfinite(history: History) -> Finding | None:
    bad = history.values("weight_nonfinite") > 0
    if not bad.any():
        return None
    record = int(np.argmax(bad.any(axis=0)))
    tensor = history.tensors[int(np.argmax(bad[:, record]))]
    return Finding(
        "nonfinite",
        history.run,
        tensor.layer,
        int(history.steps[record]),
        "error",
        "Its weights hold NaN or Inf.",
        "Pass check_numerics=True to find where they arise.",
        tensor.name,
        "weight_nonfinite",
    )
