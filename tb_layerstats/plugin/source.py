"""Reads summaries through TensorBoard's data provider, from either of its two loaders."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import grpc
from tensorboard.context import RequestContext
from tensorboard.data import provider

from tb_layerstats.plugin.folders import Condition, Folders
from tb_layerstats.storage import hparams
from tb_layerstats.storage.metadata import HPARAMS_TAG, LOGS_TAG, PLUGIN_NAME, RECORD_TAG, TRACE_TAG

MAX_READ_BYTES = 240 << 20
"""The Rust loader refuses an answer over 256 MiB."""
_SIZE_SAMPLE = 8
_OVERHEAD_BYTES = 64
_MAX_HISTOGRAMS = 1000


@dataclass(frozen=True)
class Source:
    """The data that one request may see."""

    data: provider.DataProvider
    context: RequestContext
    experiment: str
    folders: Folders = field(default_factory=lambda: Folders({}))

    def runs(self) -> list[str]:
        """Lists the runs that have records, in the order in which they were started."""
        listed = self._series(PLUGIN_NAME, RECORD_TAG)
        found = [*listed, *self.folders.hidden(listed)]
        known = self.data.list_runs(self.context, experiment_id=self.experiment)
        started = {run.run_name: run.start_time for run in known}
        return sorted(found, key=lambda run: (started.get(run) or math.inf, run))

    def hparams(self) -> dict[str, hparams.HParams]:
        found = self._series("hparams", HPARAMS_TAG)
        logged = {run: hparams.decode(series.plugin_content) for run, series in found.items()}
        return hparams.assign(logged, set(self.runs()))

    def latest(self, run: str) -> tuple[dict[str, provider.TensorDatum], Condition]:
        """The last record and blocks of trace and logs by tag, and the condition of the files."""
        found = self._read(PLUGIN_NAME, run, [RECORD_TAG, TRACE_TAG, LOGS_TAG], 1)
        # The name comes from a request, so it is taken for a folder only if such a run exists.
        condition = self.folders.condition(run) if found or self.folders.knows(run) else Condition()
        by_tag = condition.salvaged or found
        return {tag: points[-1] for tag, points in by_tag.items() if points}, condition

    def points(self, run: str, tag: str) -> tuple[list[provider.TensorDatum], bool]:
        """As many records or blocks as one answer can hold, and whether that limit was reached.

        What TensorBoard leaves out is random, but never the last one.
        """
        sizes = [len(record_bytes(point)) for point in self._points(run, tag, _SIZE_SAMPLE)]
        limit = max(1, MAX_READ_BYTES // (max(sizes, default=0) + _OVERHEAD_BYTES))
        while True:
            try:
                points = self._points(run, tag, limit)
            except grpc.RpcError as error:
                if limit == 1 or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
                limit //= 2
            else:
                return points, len(points) == limit

    def histograms(self, run: str, tags: Collection[str]) -> dict[str, list[provider.TensorDatum]]:
        return self._read("histograms", run, tags, _MAX_HISTOGRAMS)

    def _series(self, plugin: str, tag: str) -> dict[str, provider.TensorTimeSeries]:
        """Describes the tag in each run that has it."""
        wanted = provider.RunTagFilter(tags=[tag])
        found = self.data.list_tensors(
            self.context, experiment_id=self.experiment, plugin_name=plugin, run_tag_filter=wanted
        )
        return {run: tags[tag] for run, tags in found.items() if tags}

    def _points(self, run: str, tag: str, limit: int) -> list[provider.TensorDatum]:
        return self._read(PLUGIN_NAME, run, [tag], limit).get(tag, [])

    def _read(
        self, plugin: str, run: str, tags: Collection[str], limit: int
    ) -> dict[str, list[provider.TensorDatum]]:
        return self.data.read_tensors(
            self.context,
            experiment_id=self.experiment,
            plugin_name=plugin,
            downsample=limit,
            run_tag_filter=provider.RunTagFilter(runs=[run], tags=tags),
        ).get(run, {})


def record_bytes(point: provider.TensorDatum) -> bytes:
    """A summary that is not a single string gives empty bytes, which decode as damaged."""
    value = point.numpy.item() if point.numpy.size == 1 else None
    return value if isinstance(value, bytes) else b""
