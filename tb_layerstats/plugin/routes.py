"""The plugin's HTTP routes. docs/routes.md is their reference."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from tensorboard import errors, plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from tb_layerstats.plugin import comparing, payloads, steps, task
from tb_layerstats.plugin.cache import RunCache
from tb_layerstats.plugin.distributions import distributions
from tb_layerstats.plugin.folders import Folders, roots_in
from tb_layerstats.plugin.source import Source
from tb_layerstats.storage.history import History
from tb_layerstats.storage.metadata import PLUGIN_NAME

_App = Callable[..., Iterable[bytes]]
BUNDLE = Path(__file__).parent / "static" / "index.js"
_LAST_STEP = "9" * 18
_BUNDLE_ROUTE = "/static/index.js"
_NO_BUNDLE = """export function render() {
  document.body.style = "font: 14px sans-serif; color: gray; margin: 48px";
  document.body.textContent = "This copy of tb-layerstats has no dashboard bundle. " +
    "Install it again with pip, or run `npm ci && npm run build` in its frontend folder.";
}"""


class LayerStatsPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._data = context.data_provider
        spec = getattr(context.flags, "logdir_spec", "")
        self._folders = Folders({context.logdir: None} if context.logdir else roots_in(spec))
        self._cache = RunCache((context.sampling_hints or {}).get(PLUGIN_NAME, 0))

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself once a run has our records.

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path=_BUNDLE_ROUTE, tab_name="Layer Stats")

    def get_plugin_apps(self) -> dict[str, _App]:
        return {
            _BUNDLE_ROUTE: _serve_bundle,
            "/catalog": self._json_route(lambda source: payloads.catalogs()),
            "/runs": self._json_route(Source.runs),
            "/run": self._json_route(self._run, "run"),
            "/series": self._json_route(
                self._series, "run", "statistic", encoding="numbers", tensors="all"
            ),
            "/trace": self._range_route(steps.trace),
            "/layer_norms": self._range_route(steps.layer_norms),
            "/findings": self._json_route(self._findings, "run"),
            "/checklist": self._json_route(self._checklist, "run"),
            "/task": self._json_route(self._task, "run"),
            "/cited": self._json_route(self._cited, "run", "rule", "layer"),
            "/summary": self._json_route(self._cache.summary, "run"),
            "/hparams": self._json_route(Source.hparams),
            "/compare": self._json_route(self._compare, "base", "run"),
            "/distributions": self._json_route(self._distributions, "run", "layer"),
        }

    def _run(self, source: Source, run: str) -> payloads.Json:
        return self._cache.get(source, run).description

    def _series(
        self, source: Source, run: str, statistic: str, encoding: str, tensors: str
    ) -> payloads.Json:
        if encoding not in ("numbers", "base64"):
            raise errors.InvalidArgumentError(f"encoding is numbers or base64, not {encoding!r}")
        if tensors not in ("all", "largest"):
            raise errors.InvalidArgumentError(f"tensors is all or largest, not {tensors!r}")
        history = self._cache.get(source, run).history
        if statistic not in history.statistics:
            raise errors.NotFoundError(
                f"run {run!r} has no statistic {statistic!r}. "
                f"It has: {', '.join(history.statistics) or 'none'}"
            )
        return payloads.series(history, statistic, encoding == "base64", tensors == "largest")

    def _findings(self, source: Source, run: str) -> list[payloads.Json]:
        return [dataclasses.asdict(finding) for finding in self._cache.get(source, run).findings]

    def _checklist(self, source: Source, run: str) -> list[payloads.Json]:
        return [dataclasses.asdict(check) for check in self._cache.get(source, run).checks]

    def _task(self, source: Source, run: str) -> list[payloads.Json]:
        return task.parts(self._cache.get(source, run).judged)

    def _cited(self, source: Source, run: str, rule: str, layer: str) -> payloads.Json:
        loaded = self._cache.get(source, run)
        for finding in (each for check in loaded.checks for each in check.findings):
            if (finding.rule, finding.layer) == (rule, layer):
                return payloads.cited(loaded.history, finding)
        raise errors.NotFoundError(f"run {run!r} has no finding {rule!r} in {layer!r}")

    def _compare(self, source: Source, base: str, run: str) -> payloads.Json:
        return comparing.compare(*(self._cache.get(source, name).judged for name in (base, run)))

    def _distributions(self, source: Source, run: str, layer: str) -> payloads.Json:
        history = self._cache.get(source, run).history
        if not any(known.name == layer for known in history.layers):
            raise errors.NotFoundError(f"run {run!r} has no layer {layer!r}")
        return distributions(source, history, layer)

    def _range_route(self, answer: Callable[[History, int, int], payloads.Json]) -> _App:
        def in_range(source: Source, run: str, first: str, last: str) -> payloads.Json:
            ends = _step("first", first), _step("last", last)
            return answer(self._cache.get(source, run).history, *ends)

        return self._json_route(in_range, "run", first="0", last=_LAST_STEP)

    def _json_route(self, answer: Callable[..., object], *required: str, **defaults: str) -> _App:
        """A WSGI application that calls `answer` with a source and the query's parameters."""

        @Request.application
        def route(request: Request) -> Response:
            source = Source(
                self._data,
                plugin_util.context(request.environ),
                plugin_util.experiment_id(request.environ),
                self._folders,
            )
            given = [*required, *(name for name in defaults if name in request.args)]
            body = answer(source, **defaults | {name: _parameter(request, name) for name in given})
            # Respond would walk a dict value by value, which takes longer than encoding it.
            text = json.dumps(body, separators=(",", ":"), allow_nan=False)
            # Packed floats hardly shrink, and trying takes longer than all the rest.
            coding = "identity" if request.args.get("encoding") == "base64" else None
            return http_util.Respond(request, text, "application/json", content_encoding=coding)

        return route


def _parameter(request: Request, name: str) -> str:
    values = request.args.getlist(name)
    if len(values) != 1 or not values[0]:
        raise errors.InvalidArgumentError(f"give the query parameter {name!r} once, with a value")
    return values[0]


def _step(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= len(_LAST_STEP)):
        raise errors.InvalidArgumentError(f"{name} is a step, such as 1200, not {text!r}")
    return int(text)


@Request.application
def _serve_bundle(request: Request) -> Response:
    code = BUNDLE.read_bytes() if BUNDLE.is_file() else _NO_BUNDLE
    return http_util.Respond(request, code, "text/javascript")
