"""What a report shows of a run, whatever its format."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from tb_layerstats import figures
from tb_layerstats.diagnosis import Diagnosis, Finding
from tb_layerstats.diagnosis.checklist import title_of
from tb_layerstats.diagnosis.finding import gaps_in
from tb_layerstats.diagnosis.marks import Mark, marks_of
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures import task_parts
from tb_layerstats.diagnosis.pictures.charts import Part
from tb_layerstats.diagnosis.verdict import cited_by
from tb_layerstats.figures import lines, steps
from tb_layerstats.figures.selection import Plotted
from tb_layerstats.storage.history import History
from tb_layerstats.words import counted

INK = "#212121"
STYLE: list[Any] = [
    "default",  # This undoes the user's matplotlibrc.
    {
        **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
        **dict.fromkeys(("xtick.color", "ytick.color"), INK),
        "font.size": 8,
        "axes.formatter.useoffset": False,
        "axes.linewidth": 0.6,
        "axes.titlesize": 9,
        "axes.titleweight": "bold",
        "svg.fonttype": "none",
        "svg.hashsalt": "tb-layerstats",
    },
]

TONES = {"error": "#c62828", "warning": "#b45309"}


class Panel(NamedTuple):
    title: str
    caption: str
    function: Callable[..., Axes]
    arguments: tuple[object, ...] = ()
    """What the function takes after the history."""

    def draw(self, history: History, ax: Axes) -> Axes:
        return self.function(history, *self.arguments, ax=ax)


class RunReport:
    """The texts, findings and panels of one run."""

    def __init__(self, history: History, folder: str = ".") -> None:
        """`folder` is the last part of the log directory, for a run that has no name of its own."""
        self.history = history
        names = {".": folder, "train": f"{folder}/train"}  # The second is Keras's.
        self.title = f"Run {names.get(history.run, history.run)}"
        self.remarks = [*history.notices, *history.notes]
        self.diagnosis = diagnosis = Diagnosis(history)
        self.findings, self.gaps = diagnosis.findings, gaps_in(diagnosis.not_checked)
        self.gravest = min(self.findings, key=lambda finding: finding.severity, default=None)
        self.summary = "No readable measurement"
        if history.records:
            counts = {"layer": len(history.layers), "measurement": len(history.records)}
            counts |= {"step": int(history.steps[-1]), "epoch": int(history.epochs[-1])}
            self.summary = ", ".join(counted(n, noun) for noun, n in counts.items() if n)

    @functools.cached_property
    def marks(self) -> list[Mark]:
        return marks_of(self.history, self.findings)

    @functools.cached_property
    def panels(self) -> list[Panel]:
        return list(_panels(self.history, self.marks))

    @functools.cached_property
    def parts(self) -> dict[TaskPart, Part]:
        return task_parts(self.history)

    @property
    def reported(self) -> list[Finding]:
        """The findings, and then the hints."""
        return self.findings + self.diagnosis.hints

    @property
    def verdict(self) -> str:
        """A few words for a list of runs."""
        if first := self.gravest:
            what = f"{title_of(first.rule)} in {first.label or 'the model'}"
            return f"{first.severity.capitalize()}: {what}{self.besides}"
        if self.history.flaw:
            return f"The log {self.history.flaw.value}"
        return "No findings" + ", partly checked" * bool(self.gaps)

    @property
    def besides(self) -> str:
        """What follows the gravest finding in a verdict."""
        more = f", and {len(self.findings) - 1} more" * (len(self.findings) > 1)
        return f"{more}. The log {self.history.flaw.value}" if self.history.flaw else more

    @property
    def conclusion(self) -> str:
        """Sentences on how much was found, and how much could be checked."""
        found = counted(len(self.findings), "finding") if self.findings else "No findings"
        if self.history.flaw:
            return f"The log {self.history.flaw.value}. {found} in what could be read."
        if unchecked := len(self.diagnosis.not_checked):
            rules = len(self.diagnosis.answers)
            return f"{found}. {unchecked} of {rules} rules could not be checked."
        return f"{found}. Every rule was checked."

    def mark_of(self, finding: Finding) -> Mark | None:
        """The mark whose surrounding steps are the finding's evidence."""
        marks = self.marks if finding.picture == "steps" else []
        return next((mark for mark in marks if mark.step == finding.step), None)


def _panels(history: History, marks: list[Mark]) -> Iterator[Panel]:
    """Yields the panels for which the run has values, the line charts before the heat maps."""

    def has(statistic: str) -> bool:
        return bool(np.isfinite(history.values(statistic)).any())

    if history.trace.has("loss").any():
        caption = "Each step's own loss. Thinning keeps every peak."
        yield Panel("Loss at every step", caption, steps.true_loss, (marks,))
    logs = [s for s in history.statistics if s.startswith("logs/") and "loss" in s and has(s)]
    if losses := [s for s in logs if s in ("logs/loss", "logs/val_loss")] or logs[:4]:
        yield Panel(
            "Loss", "As training reported it, at each measurement.", figures.curves, (losses,)
        )
    if has("info_ty"):
        caption = "Up: a layer tells more about the label. Left: it keeps less of the input."
        yield Panel("Information plane", caption, figures.information_plane)
    elif has("info_xt"):
        caption = "How much of the input each layer keeps, as the estimator sees it."
        yield Panel("Information about the input", caption, figures.curves, ("info_xt",))
    if has("grad_snr"):
        caption = "High: batches agree on a direction. At the floor: they cancel like noise."
        yield Panel("Gradient signal-to-noise ratio", caption, figures.gradient_snr)
    maps = [
        ("grad_norm", "Gradients", "Many decades less at the top is a vanishing gradient."),
        ("update_ratio", "Updates", "How far one step moves the weights, relative to their size."),
        ("activation_std", "Activations", "A steady rise or fall with depth is a loss of scale."),
        ("weight_norm", "Weights", "The size of each layer's weights."),
    ]
    for statistic, title, caption in [each for each in maps if has(each[0])][:3]:
        yield Panel(title, caption, figures.heatmap, (statistic,))


def draw_evidence(history: History, finding: Finding, ax: Axes) -> None:
    """Draws the curve that a finding cites, and marks the finding's step."""
    if cited := cited_by(history, finding):
        lines.against_threshold(history, cited, finding.layer, ax)
    else:
        shown = Plotted(history, [finding.statistic], None)
        # Trouble with a gradient is relative, so it is drawn beside the last layer.
        keys = [(finding.layer, finding.tensor)]
        keys += [shown.tensors[-1].key] * finding.rule.endswith("_gradient")
        shown.tensors, shown.title = [t for t in history.tensors if t.key in keys], None
        lines.draw(shown, ax)
    mark_onset(ax, finding.step)


def mark_onset(ax: Axes, step: int) -> None:
    """The label takes the place above the axis where a factor such as 1e-5 would stand."""
    if isinstance(ax.yaxis.get_major_formatter(), ScalarFormatter):
        ax.yaxis.set_major_formatter("{x:g}")
    ax.axvline(step, color="#f57c00", linewidth=1, zorder=1)
    mark = ax.get_xaxis_transform()
    ax.text(step, 1.03, "onset", transform=mark, color=TONES["warning"], ha="center")
