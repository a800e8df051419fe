"""What the routes answer, as plain functions of a history. docs/routes.md describes each field."""

import base64
import itertools
import math

import numpy as np

from tb_layerstats.diagnosis import Finding
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.diagnosis.verdict import cited_by
from tb_layerstats.plugin.diffusion import diffusion_starts
from tb_layerstats.stats import catalog
from tb_layerstats.storage.history import History
from tb_layerstats.storage.keras_conventions import layer_keys
from tb_layerstats.storage.record import RUN, Tensor
from tb_layerstats.storage.table import nullable

Json = dict[str, object]
_GRADIENT = "grad_nonfinite"
"""Every gradient has this statistic, also one that is too broken to have a norm."""


def catalogs() -> Json:
    return {
        "statistics": [_statistic(s) for s in catalog.STATISTICS.values()],
        "rules": [_rule(rule) for rule in RULES.values()],
        "hints": [_rule(rule) for rule in HINTS.values()],
    }


def describe(history: History) -> Json:
    moments = history.moments
    own_window = [tensor for tensor, _ in history.series("window") if tensor.layer]
    keys = layer_keys(history.framework, history.layers)
    described = [catalog.describe(name, history.own_statistics) for name in history.statistics]
    return {
        "steps": history.steps.tolist(),
        "epochs": history.epochs.tolist(),
        "fractional_epochs": nullable(history.fractional_epochs()),
        "batch_sizes": [moment.batch_size or None for moment in moments],
        "has_gradients": [_GRADIENT in record.columns for record in history.records],
        "without_gradient": _without_gradient(history),
        "layers": [
            _fields(layer._asdict(), but="is_own") | {"key": keys[layer.name]}
            for layer in history.layers
        ],
        "tensors": [
            _fields(t._asdict(), but="origin") | {"is_kernel": t.is_kernel} for t in history.tensors
        ],
        "statistics": history.statistics,
        "descriptions": [_statistic(s) for s in described if s.on in ("logs", "own")],
        "framework": history.framework,
        "estimators": history.estimators,
        "fixed_weights": any(moment.fixed_weights for moment in moments),
        "noise_floor": _lines([(t, history.noise_floor(*t.key)) for t in [RUN, *own_window]]),
        "diffusion": _diffusion(history, own_window),
        "nonfinite_logs": _nonfinite_logs(history),
        "traced": history.trace.steps[[0, -1]].tolist() if len(history.trace) else None,
        "notes": history.notes,
        "notices": history.notices,
        "flaw": history.flaw.value if history.flaw else "",
    }


def series(
    history: History, statistic: str, is_packed: bool = False, only_largest: bool = False
) -> Json:
    """`is_packed` gives values as base64, which takes a tenth of the time that decimals do."""
    lines = history.series(statistic)
    if only_largest:
        by_layer = itertools.groupby(lines, lambda line: line[0].layer)
        lines = [max(own, key=lambda line: abs(math.prod(line[0].shape))) for _, own in by_layer]
    return {
        "steps": history.steps.tolist(),
        "epochs": history.epochs.tolist(),
        "series": _lines(lines, is_packed),
    }


def cited(history: History, finding: Finding) -> Json:
    if (found := cited_by(history, finding)) is None:
        return {"series": []}
    return found._asdict() | {"steps": history.steps.tolist(), "series": _lines(found.series, True)}


def _rule(rule: Rule) -> Json:
    others = [other for other in RULES.values() if other is not rule]
    fields = "name", "title", "needs", "stage", "scope", "picture"
    return {name: getattr(rule, name) for name in fields} | {
        "explains": [other.name for other in others if other.shows in rule.causes],
        "yields_to": [other.name for other in others if rule.shows in other.causes],
    }


def _statistic(statistic: catalog.Statistic) -> Json:
    return _fields(vars(statistic), but="formula") | {"group": catalog.GROUPS[statistic.on]}


def _fields(declared: Json, but: str) -> Json:
    return {name: value for name, value in declared.items() if name != but}


def _without_gradient(history: History) -> list[str]:
    reached = {tensor.layer for tensor, _ in history.series(_GRADIENT)}
    learners = (t.layer for t in history.tensors if t.role == "weight" and t.purpose != "state")
    return [layer for layer in dict.fromkeys(learners) if reached and layer not in reached]


def _diffusion(history: History, own_window: list[Tensor]) -> list[Json]:
    if not (lines := history.series("grad_snr")):
        return []
    usual, own = history.noise_floor(), {t.key: history.noise_floor(*t.key) for t in own_window}
    floors = np.array([own.get(tensor.key, usual) for tensor, _ in lines])
    starts = diffusion_starts(np.array([snr for _, snr in lines]), floors)
    return [
        {"layer": tensor.layer, "tensor": tensor.name, "step": int(history.steps[start])}
        for (tensor, _), start in zip(lines, starts, strict=True)
        if start >= 0
    ]


def _nonfinite_logs(history: History) -> dict[str, list[int]]:
    """A loss that is NaN is news, but in a series it looks like one that was not recorded."""
    logs = (name for name in history.statistics if name.startswith(catalog.LOGS))
    steps = {name: history.steps[history.logged_nonfinite(name)].tolist() for name in logs}
    return {name: found for name, found in steps.items() if found}


def _lines(lines: list[tuple[Tensor, np.ndarray]], is_packed: bool = False) -> list[Json]:
    rows = [values for _, values in lines]
    encoded = packed(np.array(rows)) if is_packed and rows else map(nullable, rows)
    return [
        {"layer": tensor.layer, "tensor": tensor.name, "values": values}
        for (tensor, _), values in zip(lines, encoded, strict=True)
    ]


def packed(table: np.ndarray) -> list[str]:
    """Each row as little-endian floats, 32 bits wide where that loses nothing and otherwise 64."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = table.astype("<f4")
    is_exact = ((narrow == table) | np.isnan(table)).all(axis=1).tolist()
    rows = (narrow[i] if exact else table[i].astype("<f8") for i, exact in enumerate(is_exact))
    return [base64.b64encode(row.tobytes()).decode() for row in rows]
