"""Replays a run record by record, as it is judged while training goes on."""

from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.storage.history import History
from tb_layerstats.storage.trace import Block, Trace


def prefixes(history):
    for count, step in enumerate(history.steps, 1):
        rows = history.trace.rows[history.trace.steps <= step]
        trace = Trace([Block(1, rows)] if len(rows) else [])
        yield History(history.run, history.records[:count], trace=trace)


def assert_what_is_certain_stays(history):
    """Wherever the run might have ended, its findings hold all that was certain by then."""
    announced = set()
    for prefix in prefixes(history):
        announced |= {(f.rule, f.layer) for f in Diagnosis(prefix, is_live=True).certain}
        assert announced <= {(f.rule, f.layer) for f in Diagnosis(prefix).findings}
    return announced
