"""Checks that the picture which a finding names has something to draw."""

import json

import numpy as np

from tb_layerstats.diagnosis.pictures import task_parts
from tb_layerstats.diagnosis.verdict import cited_by
from tb_layerstats.plugin import task


def assert_its_picture_has_data(history, finding):
    if finding.picture == "steps":
        assert history.trace.has("loss").any() and finding.step <= history.trace.steps[-1]
    elif finding.picture == "curves":
        assert np.isfinite(history.values(finding.statistic)).any()
    elif finding.picture == "layer":
        values = history.get(finding.statistic, finding.layer, finding.tensor)
        if cited := cited_by(history, finding):
            [values] = [each for tensor, each in cited.series if tensor.layer == finding.layer]
        assert finding.layer and np.isfinite(values).any()
    else:
        charts = task_parts(history)[finding.picture].charts
        assert charts and all(chart.has_number and chart.axis for chart in charts)
    json.dumps(task.parts(history), allow_nan=False)
