"""All the records of one run, as arrays over time."""

import math
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import TypeVar

import numpy as np

from tb_layerstats.stats.catalog import depends_on_source
from tb_layerstats.stats.gradients import snr_noise_floor
from tb_layerstats.storage import codec, keras_conventions, logged, trace_codec
from tb_layerstats.storage.damage import Damage, gravest
from tb_layerstats.storage.logged import POINT, Logged
from tb_layerstats.storage.record import FROM_TRAINING, Layout, Moment, Record, Tensor
from tb_layerstats.storage.trace import Trace, gap_notice
from tb_layerstats.task.summary import Task

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class History:
    """Rows are `tensors`, columns are `steps`, and NaN stands for an absent value.

    `layers` and `tensors` join those of all records, in forward order, each as the latest record
    describes it. `notices` are sentences on what could not be read, and `notes` are the latest
    record's sentences on what was not measured. `logs` holds what was logged at any step.
    """

    def __init__(
        self,
        run: str,
        records: Iterable[Record],
        notices: Iterable[str] = (),
        trace: Trace | None = None,
        logs: Logged | None = None,
        damage: Iterable[Damage] = (),
    ) -> None:
        self.run, self.trace, self.logs = run, trace or Trace(), logs or {}
        self.records = [
            record if record.moment.framework else keras_conventions.upgrade(record)
            for record in drop_overwritten(records)
        ]
        self.moments = [record.moment for record in self.records]
        self.steps = np.array([moment.step for moment in self.moments], np.int64)
        self.damage = list(damage)
        has_every_step = bool(self.damage and len(self.trace) and not self.trace_gaps())
        lost = [each for each in self.damage if not (each.is_superseded and has_every_step)]
        self.flaw = gravest(lost)
        """None if nothing of the log is known to be lost."""
        self.notices = [*notices, *(each.notice for each in lost if each.notice)]
        self.epochs = np.array([moment.epoch for moment in self.moments], np.int64)
        self.statistics = list(dict.fromkeys(chain.from_iterable(r.columns for r in self.records)))
        self.own_statistics = {name for moment in self.moments for name in moment.own_statistics}
        self.estimators = list(dict.fromkeys(m.estimator for m in self.moments if m.estimator))
        latest = self.moments[-1] if self.moments else Moment(0)
        self.framework, self.notes = latest.framework, latest.notes
        sources = [moment.activation_source for moment in self.moments]
        self._listened = np.array([source == FROM_TRAINING for source in sources], bool)
        self.listens = next(filter(None, reversed(sources)), "") == FROM_TRAINING
        """Whether the latest activations are those of training's own forward pass."""

        newest_first = list(dict.fromkeys(record.layout for record in reversed(self.records)))
        self.layers = _join({x.name: x for x in layout.layers} for layout in newest_first)
        self.tensors = _join({x.key: x for x in layout.tensors} for layout in newest_first)
        self._row = {tensor.key: i for i, tensor in enumerate(self.tensors)}
        self._rows_of = {
            layout: np.array([self._row[x.key] for x in layout.tensors], np.intp)
            for layout in newest_first
        }
        self._values: dict[str, np.ndarray] = {}
        self._inherited: dict[str, np.ndarray] = {}

    @classmethod
    def decode(
        cls,
        run: str,
        blobs: Iterable[bytes],
        damage: Iterable[Damage] = (),
        trace_blobs: Iterable[bytes] = (),
        narrow: Callable[[Record], Record] = lambda record: record,
        log_blobs: Iterable[bytes] = (),
    ) -> "History":
        """Takes records and blocks in the order written. Unreadable ones become a notice.

        Each record passes through `narrow`, which can drop what is not needed.
        """
        records, of_records = codec.decode_all(lambda b: narrow(codec.decode(b)), blobs, "record")
        blocks, of_blocks = codec.decode_all(trace_codec.decode, trace_blobs, "trace block")
        logs, of_logs = codec.decode_all(logged.decode, log_blobs, "log block")
        damage = [*damage, *of_records, *of_blocks, *of_logs]
        return cls(run, records, (), Trace(blocks), logged.joined(logs), damage)

    def inherit(self, earlier: "History") -> None:
        """Reuses the tables that `earlier` has built, for the records with which both begin."""
        if earlier._row == self._row:
            is_same = [*map(operator.is_, earlier.records, self.records), False]
            tables, shared = earlier._inherited | earlier._values, is_same.index(False)
            self._inherited = {name: table[:, :shared] for name, table in tables.items()}

    def kind_of(self, layer: str) -> str:
        """The layer's class, or "" if no record has the layer."""
        return next((each.kind for each in self.layers if each.name == layer), "")

    def tasks(self) -> list[tuple[Moment, Task]]:
        """Gives the moment and the task of each record that describes the task."""
        return [(record.moment, record.task) for record in self.records if record.moment.task]

    def trace_gaps(self) -> list[tuple[int, int]]:
        return self.trace.gaps(int(self.steps[0])) if self.records else []

    def note_gaps(self) -> None:
        """Call it if the trace is all that was written, and not a part that was chosen."""
        if gaps := self.trace_gaps():
            self.notices.append(gap_notice(gaps))

    def warn_of_notices(self, stacklevel: int) -> None:
        """`stacklevel` is what the caller would pass to `warnings.warn` itself."""
        for notice in self.notices:
            warnings.warn(f"tb_layerstats: {self.run}: {notice}", stacklevel=stacklevel + 1)

    def values(self, statistic: str) -> np.ndarray:
        """A read-only array of shape (tensors, steps)."""
        if statistic not in self.statistics:
            return np.broadcast_to(np.nan, (len(self.tensors), len(self.records)))
        if statistic not in self._values:
            table = np.full((len(self.records), len(self.tensors)), np.nan)
            known = self._inherited.pop(statistic, table[:0].T).T
            table[: len(known)] = known
            # Most records have the same rows, and those are filled in at once.
            alike: dict[tuple[Layout, int], list[int]] = {}
            for i, record in enumerate(self.records[len(known) :], len(known)):
                if (column := record.columns.get(statistic)) is not None:
                    alike.setdefault((record.layout, id(column.rows)), []).append(i)
            for (layout, _), lines in alike.items():
                columns = [self.records[i].columns[statistic] for i in lines]
                rows = self._rows_of[layout][columns[0].rows]
                table[np.ix_(lines, rows)] = np.array([column.values for column in columns])
            table.flags.writeable = False
            self._values[statistic] = table.T
        return self._values[statistic]

    def built_in(self, statistic: str) -> np.ndarray:
        """Gives those `values` that can be judged, and set against each other.

        They are NaN wherever a statistic of the user's had that name, and wherever activations had
        another source than the latest.
        """
        hidden = np.zeros(len(self.moments), bool)
        if statistic in self.own_statistics:
            hidden |= [statistic in moment.own_statistics for moment in self.moments]
        if depends_on_source(statistic):
            hidden |= self._listened != self.listens
        table = self.values(statistic)
        return np.where(hidden, np.nan, table) if hidden.any() else table

    def spoilt(self, kind: str) -> np.ndarray:
        """Counts the NaN and Inf in each "weight" or "activation", without those of a mask."""
        return self.built_in(f"{kind}_nonfinite") - np.nan_to_num(self.built_in(f"{kind}_masked"))

    def series(self, statistic: str) -> list[tuple[Tensor, np.ndarray]]:
        """Each tensor that ever has the statistic, with its values."""
        table = self.values(statistic)
        return [(self.tensors[i], table[i]) for i in np.flatnonzero(~np.isnan(table).all(axis=1))]

    def get(self, statistic: str, layer: str = "", tensor: str = "") -> np.ndarray:
        """The values of one tensor, or by default those of the run as a whole."""
        row = self._row.get((layer, tensor))
        return np.full(len(self.steps), np.nan) if row is None else self.values(statistic)[row]

    def logged_nonfinite(self, statistic: str) -> np.ndarray:
        """Whether a log was NaN or Inf at each step. In `values`, a NaN looks like no value."""
        columns = (record.columns.get(statistic) for record in self.records)
        values = (() if column is None else column.values.tolist() for column in columns)
        return np.array([not all(map(math.isfinite, each)) for each in values], bool)

    def logged(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a value was logged, measured or not, and the values, NaN included."""
        values, others = self.get(statistic), self.logs_between_records(statistic)
        has = np.isfinite(values) | self.logged_nonfinite(statistic)
        steps = np.r_[self.steps[has], others["step"]]
        order = np.argsort(steps)
        return steps[order], np.r_[values[has], others["value"]][order]

    def losses(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps and values of training's loss: the trace's, or else those that were logged."""
        if not (has := self.trace.has("loss")).any():
            return self.logged("logs/loss")
        return self.trace.steps[has], self.trace.rows["loss"][has].astype(np.float64)

    def logs_between_records(self, statistic: str) -> np.ndarray:
        """The logged points that no record holds."""
        points = self.logs.get(statistic, np.empty(0, POINT))
        recorded = [record.moment.step for record in self.records if statistic in record.columns]
        return points[~np.isin(points["step"], recorded)]

    def noise_floor(self, layer: str = "", tensor: str = "") -> np.ndarray:
        """The gradient SNR that pure noise would show."""
        own = self.get("window", layer, tensor)
        window = np.where(np.isnan(own), self.get("window"), own)
        return snr_noise_floor(window, np.array([moment.population for moment in self.moments]))

    def fractional_epochs(self) -> np.ndarray:
        """Each measurement's time in epochs. It is NaN inside an epoch of unknown length."""
        lengths = {m.epoch - (m.epoch_step == 0): m.epoch_length for m in self.moments}
        parts = [m.epoch_step and m.epoch_step / (lengths[m.epoch] or np.nan) for m in self.moments]
        return self.epochs + np.array(parts, np.float64)


def drop_overwritten(records: Iterable[Record]) -> list[Record]:
    """A record replaces all earlier ones at or after its step, as in TensorBoard's Rust loader."""
    kept: list[Record] = []
    for record in records:
        while kept and kept[-1].moment.step >= record.moment.step:
            kept.pop()
        kept.append(record)
    return kept


def _join(orders: Iterable[dict[_K, _V]]) -> list[_V]:
    """Merges ordered dicts. Earlier ones win, and a new key goes after the key that it followed."""
    joined: dict[_K, _V] = {}
    for order in orders:
        if not joined or order.keys() <= joined.keys():
            joined = joined or order
            continue
        extra: dict[_K | None, list[tuple[_K, _V]]] = {}
        anchor = None
        for key, value in order.items():
            if key in joined:
                anchor = key
            else:
                extra.setdefault(anchor, []).append((key, value))
        pairs = extra.get(None, [])
        for key, known in joined.items():
            pairs += [(key, known), *extra.get(key, [])]
        joined = dict(pairs)
    return list(joined.values())
