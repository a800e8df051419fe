"""What the browser tests' runs hold."""

import math

STEPS = [0, 32, 64, *range(100, 2001, 100)]
BIG = [f"net/block{i // 10}_conv{i % 10}" for i in range(300)]
SOURCES = '{"lines": [["<b>net.py", 13, 0]], "sites": {"optimizer": {"": 0}}}'
ODD_NAMES = ["<img src=x onerror=alert(1)>", "=1+1", '$x_1, "層"', "__proto__"]


def sicken(tensor, statistics):
    if tensor.layer == "dense_8" and "dead_fraction" in statistics:
        statistics["dead_fraction"] = min(1, 30 * statistics["dead_fraction"])


def blow_up(tensor, statistics):
    if tensor.role == "weight":
        statistics["weight_nonfinite"] = math.prod(tensor.shape)
    elif tensor.role == "run":
        statistics["logs/loss"] = float("nan")


def stall(tensor, statistics):
    """The first layer's gradient is 0, the last has none, and each window is a whole epoch."""
    if tensor.layer == "dense_2":
        for name in [name for name in statistics if name.startswith(("grad_", "update_"))]:
            del statistics[name]
    if tensor.layer == "dense" and statistics.pop("grad_snr", None):
        statistics["grad_norm"] = 0
    if "window" in statistics:
        statistics["window"] = 100


def odd(tensor, statistics):
    """A statistic of the user's own with zeros and gaps, and a layer at the ceiling."""
    if tensor.layer == "=1+1" and tensor.role == "activation":
        statistics |= {"info_xt": 10, "info_xt_at_ceiling": 1}
        growth = statistics["activation_std"] - 0.5
        if not 0.3 < growth < 0.38:
            statistics["<i>mine"] = growth if growth > 0.1 else 0


def fade(factor):
    """Hardly any gradient reaches the first two layers."""

    def change(tensor, statistics):
        if tensor.layer in ("dense", "dense_1") and "grad_norm" in statistics:
            statistics["grad_norm"] *= factor
        if "logs/loss" in statistics:
            statistics["logs/loss"] = 2.1

    return change
