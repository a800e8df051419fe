"""Decoded runs, shared by all requests and kept until a run changes."""

import functools
import operator
import threading
import zlib
from collections import OrderedDict
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Generic, TypeVar

from tensorboard import errors
from tensorboard.data import provider

from tb_layerstats.diagnosis import Diagnosis, Finding
from tb_layerstats.diagnosis.checklist import Check, checklist, title_of
from tb_layerstats.diagnosis.evidence.missing import NO_TRACE
from tb_layerstats.diagnosis.finding import gaps_in
from tb_layerstats.diagnosis.marks import marks_of
from tb_layerstats.plugin.comparing import summarize
from tb_layerstats.plugin.folders import Condition
from tb_layerstats.plugin.payloads import Json, describe
from tb_layerstats.plugin.source import Source, record_bytes
from tb_layerstats.storage import codec, logged, trace_codec
from tb_layerstats.storage.damage import Damage
from tb_layerstats.storage.history import History
from tb_layerstats.storage.metadata import LOGS_TAG, PLUGIN_NAME, RECORD_TAG, TRACE_TAG
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import Block, Trace

MAX_CACHED_BYTES = 512 << 20
"""The limit counts encoded records. The runs that were used longest ago are dropped first."""
_T = TypeVar("_T")
_DECODERS: dict[str, tuple[ModuleType, str]] = {
    RECORD_TAG: (codec, "record"),
    TRACE_TAG: (trace_codec, "trace block"),
    LOGS_TAG: (logged, "log block"),
}
_THINNED = "TensorBoard hands over only part of the trace"
_CURE = f"Remove {PLUGIN_NAME} from --samples_per_plugin, or use `tb-layerstats check`."
_HAS_GAPS = f"{_THINNED}, so steps are missing and spikes are not checked. {_CURE}"


@dataclass(frozen=True)
class _Decoded(Generic[_T]):
    """All that was read under one tag."""

    items: list[_T]
    revision: str = ""
    size: int = 0
    notices: tuple[str, ...] = ()
    is_thinned: bool = False
    damage: tuple[Damage, ...] = ()


class LoadedRun:
    def __init__(
        self,
        run: str,
        records: _Decoded[Record],
        blocks: _Decoded[Block],
        logs: _Decoded[logged.LogBlock],
        condition: Condition,
    ) -> None:
        self.blocks, self.condition = blocks, condition
        self.parts: list[_Decoded[Any]] = [records, blocks, logs]
        notices = records.notices + blocks.notices + logs.notices
        damage = condition.damage + records.damage + blocks.damage + logs.damage
        self.history = History(
            run, records.items, notices, Trace(blocks.items), logged.joined(logs.items), damage
        )
        if not blocks.is_thinned:
            self.history.note_gaps()
        self.revision = records.revision + blocks.revision + logs.revision + condition.revision
        # Blocks are stored compressed, and held both apart and joined.
        self.size = records.size + 2 * self.history.trace.rows.nbytes
        self.size += 2 * sum(points.nbytes for points in self.history.logs.values())

    @functools.cached_property
    def description(self) -> Json:
        marks = [mark._asdict() for mark in marks_of(self.judged, self.findings)]
        own = {"revision": self.revision, "marks": marks, "not_checked": self.gaps}
        return own | describe(self.history)

    @functools.cached_property
    def judged(self) -> History:
        """The history for verdicts. Across a gap in the trace, any change would look a leap."""
        if self.blocks.is_thinned:
            whole = self.history
            return History(whole.run, whole.records, logs=whole.logs, damage=whole.damage)
        return self.history

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.judged)

    @functools.cached_property
    def gaps(self) -> list[str]:
        entries = (replace(each, rule=title_of(each.rule)) for each in self._diagnosis.not_checked)
        gaps = [self._with_true_reason(gap) for gap in gaps_in(entries)]
        return gaps + [self.condition.doubt] * bool(self.condition.doubt)

    @functools.cached_property
    def checks(self) -> list[Check]:
        checks = checklist(self._diagnosis)
        if doubt := self.condition.doubt:
            unsure = functools.partial(replace, state="not checked", reason=doubt)
            checks = [unsure(check) if check.state == "clear" else check for check in checks]
        return [replace(check, reason=self._with_true_reason(check.reason)) for check in checks]

    def _with_true_reason(self, text: str) -> str:
        """The rules get no trace where TensorBoard has thinned it, although the run has one."""
        if not self.blocks.is_thinned:
            return text
        return text.replace(f"{NO_TRACE.reason} {NO_TRACE.cure}", f"{_THINNED}. {_CURE}")

    @property
    def findings(self) -> list[Finding]:
        return self._diagnosis.findings


class RunCache:
    def __init__(self, samples: int = 0) -> None:
        """`samples` is the most records of a run that TensorBoard keeps, or 0 if it keeps all."""
        self._samples = samples
        self._runs: OrderedDict[tuple[str, str], LoadedRun] = OrderedDict()
        self._loading: dict[tuple[str, str], threading.Lock] = {}
        self._summaries: dict[tuple[str, str], Json] = {}
        self._lock = threading.Lock()

    def summary(self, source: Source, run: str) -> Json:
        """These are small and outlast their runs, so that a large sweep is decoded only once."""
        key, (latest, condition) = (source.experiment, run), source.latest(run)
        revision = "".join(_revision(latest[tag]) for tag in _DECODERS if tag in latest)
        if self._summaries.get(key, {}).get("revision") != revision + condition.revision:
            loaded = self.get(source, run)
            found = summarize(loaded.history, loaded.findings)
            self._summaries[key] = {
                "revision": loaded.revision,
                "not_checked": loaded.gaps,
                **found,
            }
        return self._summaries[key]

    def get(self, source: Source, run: str) -> LoadedRun:
        """Raises TensorBoard's `NotFoundError` for a run that has never had records."""
        last_points, condition = source.latest(run)
        latest = {tag: _revision(point) for tag, point in last_points.items()}
        if RECORD_TAG not in latest and not condition.has_lost:
            raise _not_found(run)
        key = (source.experiment, run)
        # Requests for a run wait for one decoding, and hold up no other run.
        with self._loading.setdefault(key, threading.Lock()):
            loaded = self._runs.get(key)
            held = loaded.parts if loaded else [_Decoded[Any]([])] * len(_DECODERS)
            # The trace of a live run changes every few seconds, and its records seldom do.
            parts = [
                part
                if part.revision == latest.get(tag, "")
                else self._read(source, run, tag, condition)
                for tag, part in zip(_DECODERS, held, strict=True)
            ]
            if not (parts[0].revision or condition.has_lost):
                raise _not_found(run)
            is_new = any(map(operator.is_not, parts, held))
            if loaded is None or is_new or loaded.condition.revision != condition.revision:
                records, blocks, logs = parts
                loaded = LoadedRun(run, records, blocks, logs, condition)
            self._keep(key, loaded)
        return loaded

    def _read(self, source: Source, run: str, tag: str, condition: Condition) -> _Decoded[Any]:
        if condition.salvaged:
            points, is_too_large, is_thinned = condition.salvaged.get(tag, []), False, False
        else:
            points, is_too_large = source.points(run, tag)
            is_thinned = is_too_large or len(points) == self._samples
        if not points:
            return _Decoded([])
        blobs = [record_bytes(point) for point in points]
        decoder, noun = _DECODERS[tag]
        items, damage = codec.decode_all(decoder.decode, blobs, noun)
        notices = []
        if is_thinned and tag != LOGS_TAG:
            notices.append(_HAS_GAPS if tag == TRACE_TAG else _fewer(len(points), is_too_large))
        # Training may have written since `get` looked, so the revision comes from what was read.
        revision = _revision(points[-1])
        size = sum(map(len, blobs))
        return _Decoded(items, revision, size, tuple(notices), is_thinned, tuple(damage))

    def _keep(self, key: tuple[str, str], loaded: LoadedRun) -> None:
        with self._lock:
            self._runs[key] = loaded
            self._runs.move_to_end(key)
            total = sum(run.size for run in self._runs.values())
            while total > MAX_CACHED_BYTES and len(self._runs) > 1:
                total -= self._runs.popitem(last=False)[1].size


def _fewer(count: int, is_too_large: bool) -> str:
    if is_too_large:
        return (
            f"Thinned to {count:,} measurements, as TensorBoard hands over at most "
            "256 MiB at once. tb_layerstats.read() and `tb-layerstats export` give them all."
        )
    return (
        f"TensorBoard keeps only {count:,} measurements of a run. "
        f"Remove {PLUGIN_NAME} from --samples_per_plugin to see them all."
    )


def _revision(last: provider.TensorDatum) -> str:
    """Event files only grow, so a tag has changed exactly when its last point has."""
    return f"{last.step}-{last.wall_time!r}-{zlib.crc32(record_bytes(last)):08x};"


def _not_found(run: str) -> errors.NotFoundError:
    return errors.NotFoundError(f"no run named {run!r} has Layer Stats records")
