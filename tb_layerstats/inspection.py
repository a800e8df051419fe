"""`inspect`: a look at a model before it is trained."""

import hashlib
import html
import logging
import re
from collections import Counter
from pathlib import PurePosixPath
from types import ModuleType

from tb_layerstats.backends.networks import network_of
from tb_layerstats.core.at_rest import AtRest
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.options import Options, Patterns
from tb_layerstats.diagnosis import Diagnosis, Finding, format_findings
from tb_layerstats.diagnosis.finding import format_gaps
from tb_layerstats.faults import Faults
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Moment, Tensor
from tb_layerstats.task.study import TaskStudy
from tb_layerstats.words import printable

_COLUMNS = ("average_norm", "zero_rows", "grad_norm", "activation_mean", "activation_std")
_TEXT_COLUMNS = 3
_BATCHES = 8
_MLFLOW_NAME_BYTES = 250


class Inspection:
    """Prints as a table, in a terminal or a notebook.

    `metrics` maps "layer/tensor/statistic" to every value measured, also those not in the table.
    `findings` is a list like that of `diagnose`.
    """

    def __init__(self, history: History) -> None:
        diagnosis = Diagnosis(history)
        self.findings: list[Finding] = diagnosis.findings
        self._gaps = diagnosis.not_checked
        self.metrics: dict[str, float] = {}
        self._notes = history.moments[0].notes
        cells: dict[Tensor, dict[str, float]] = {tensor: {} for tensor in history.tensors}
        for statistic in history.statistics:
            for tensor, values in history.series(statistic):
                cells[tensor][statistic] = float(values[0])
        columns = [name for name in _COLUMNS if name in history.statistics]
        self._rows = [["layer", "tensor", "shape", *columns]]
        for tensor, row in cells.items():
            prefix = f"{tensor.layer}/{tensor.name}/" if tensor.layer else ""
            self.metrics |= {prefix + statistic: value for statistic, value in row.items()}
            if tensor.layer:
                shape = " × ".join("?" if size < 0 else str(size) for size in tensor.shape)
                numbers = [_number(row[name]) if name in row else "" for name in columns]
                self._rows.append([*map(printable, (tensor.layer, tensor.name)), shape, *numbers])

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in self._rows
        ]
        return "\n".join([*lines, "", self._footer()])

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if index < _TEXT_COLUMNS else "right"}">'
                f"{html.escape(cell)}</{tag}>"
                for index, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in self._rows[1:])
        return (
            f"<table><thead>{line(self._rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
            f"<pre>{html.escape(self._footer())}</pre>"
        )

    def _footer(self) -> str:
        return "\n".join([*self._notes, format_findings(self.findings), format_gaps(self._gaps)])


def inspect(
    model: object,
    data: object = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    logger: logging.Logger | None = None,
    mlflow: bool = False,
) -> Inspection:
    """Measures a built model as it is, and changes nothing in it.

    Args:
        model: A Keras model, or whatever else `Recorder` takes.
        data: Examples, in any form that `fit()` takes. They add activations and gradients.
        include: Glob patterns on "layer" or "layer/tensor". By default, everything.
        exclude: Patterns to leave out.
        logger: Gets the table, as a warning if there are findings.
        mlflow: Send `metrics` to the active MLflow run.
    """
    options = Options(include=include, exclude=exclude, gradient_window=_BATCHES)
    if not isinstance(logger, logging.Logger | logging.LoggerAdapter | None):
        raise TypeError(f"logger must be like logging.getLogger(). Received: logger={logger!r}")
    client = _mlflow_with_active_run() if mlflow else None
    network = network_of(model, options.selection)
    if not all(getattr(n.module, "built", True) for n in network.nodes() if n.parent is None):
        raise ValueError(
            "The model has no weights yet, and building it here would change it. "
            "Call it on a batch, or call model.build(input_shape), before inspect()."
        )
    instrument = Instrument(network, options, Faults(training=False))
    study = None
    if data is not None and (obstacle := network.obstacle_to_probing()):
        instrument.faults.warn(f"data= is ignored: {obstacle}.")
    elif data is not None:
        instrument.probes.read(data)
        study = TaskStudy(network.task())
        for examples in list(instrument.probes.examples.values())[:1]:
            with instrument.faults.guard("summarising the data"):
                examples.count_in(study.training)
    measurement = AtRest(instrument).measure(Moment(0), summaries=False)
    if study:
        instrument.study_task(measurement, study)
    result = Inspection(History(network.nodes()[0].name, [measurement.record()]))
    if logger:
        logger.log(logging.WARNING if result.findings else logging.INFO, "\n%s", result)
    if client:
        client.log_metrics(_with_mlflow_names(result.metrics), step=0)  # It splits long batches.
    return result


def _number(value: float) -> str:
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e9 else f"{value:.4g}"


def _mlflow_with_active_run() -> ModuleType:
    try:
        import mlflow
    except ImportError as error:
        raise ImportError("mlflow=True needs MLflow. Run: pip install mlflow") from error
    if mlflow.active_run() is None:
        raise RuntimeError("mlflow=True needs an active run. Call it inside mlflow.start_run().")
    return mlflow


def _with_mlflow_names(metrics: dict[str, float]) -> dict[str, float]:
    """MLflow may store a metric in a file of that name, so each name must be a distinct path.

    A character that it refuses becomes its code. A name that is too long loses its middle, and
    gains a hash of the whole, as does one that another metric's file or folder would have too.
    """
    refused = r"[^\w\- ./]|(?<![^/])[./]|[ .](?=/)"
    paths = {name: re.sub(refused, lambda found: f"_{ord(found[0]):x}_", name) for name in metrics}
    uses = Counter(paths.values())
    folders = {str(folder) for path in uses for folder in PurePosixPath(path).parents}
    renamed = {}
    for name, path in paths.items():
        raw = path.encode()
        if len(raw) > _MLFLOW_NAME_BYTES or path in folders or (uses[path] > 1 and path != name):
            digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
            start, end = (part.decode(errors="ignore") for part in (raw[:110], raw[110:][-120:]))
            path = f"{start}_{digest}_{end}"
        renamed[path] = metrics[name]
    return renamed
