"""What the routes answer about runs side by side. docs/routes.md describes each field."""

import dataclasses

import numpy as np

from tb_layerstats.comparison import summary
from tb_layerstats.comparison.differences import differences, in_words
from tb_layerstats.comparison.pair import Pair, finite
from tb_layerstats.diagnosis import Finding
from tb_layerstats.plugin.payloads import Json
from tb_layerstats.storage.history import History
from tb_layerstats.storage.table import nullable


def summarize(history: History, findings: list[Finding]) -> Json:
    steps, losses = summary.loss_outline(history)
    return {
        "measurements": len(history.records),
        "step": int(np.r_[0, history.steps[-1:], history.trace.steps[-1:]].max()),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "notices": history.notices,
        "flaw": history.flaw.value if history.flaw else "",
        "loss": {"steps": steps.tolist(), "values": nullable(losses)},
        "metrics": [
            {"name": name, "final": finite(final), "best": finite(best), "goal": goal}
            for name, (final, best, goal) in summary.metrics_of(history).items()
        ],
        "settings": [
            {"name": name, "label": summary.SETTINGS[name], "value": value}
            for name, value in summary.settings_of(history).items()
        ],
    }


def compare(base: History, other: History) -> Json:
    try:
        pair = Pair(base, other)
    except ValueError as error:
        return {"steps": None, "obstacle": str(error), "differences": []}
    found = [
        dataclasses.asdict(each) | {"words": in_words(each), "kind": pair.kind_of(each.layer)}
        for each in differences(pair)
    ]
    return {"steps": pair.steps[[0, -1]].tolist(), "obstacle": "", "differences": found}
