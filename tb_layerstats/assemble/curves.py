"""Precision-recall for each classifying output: a statistic, an image, curves and a scalar."""

from collections.abc import Mapping

from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.capture.heads import Head, Scored
from tb_layerstats.measure import precision_recall
from tb_layerstats.measure.precision_recall import Curve, PrecisionRecall
from tb_layerstats.summary import values

MOST_CLASS_CURVES = 10


class Curves:
    def __init__(self) -> None:
        self._heads: dict[tuple[str, str], Head] = {}
        self._collectors: dict[tuple[str, str], PrecisionRecall | None] = {}

    def add(self, batches: Mapping[Head, Scored]) -> None:
        for head, batch in batches.items():
            key = head.output.key
            if key not in self._heads:
                self._heads[key] = head
                task = head.task_for(batch)
                self._collectors[key] = (
                    None
                    if task == "regression"
                    else PrecisionRecall(task, head.logits, head.ignored_class)
                )
            if collector := self._collectors.get(key):
                collector.add(*batch)

    def finish(self, out: Measurement, statistic: str, source: str) -> list[values.Value]:
        """Adds the statistic to `out`, and returns the summaries."""
        summaries = []
        for (layer, name), collector in self._collectors.items():
            curves = collector.curves() if collector else []
            if collector and curves:
                average = precision_recall.macro_average(curves)
                out.add(self._heads[layer, name].output.describe(), {statistic: average})
                if out.wants_summaries:
                    title = f"{source}: {collector.examples:,} examples, step {out.moment.step:,}"
                    tag = layer if name == "output" else f"{layer}/{name}"
                    summaries.append(values.scalar(f"average_precision/{tag}", average))
                    summaries += _drawn(tag, curves, title)
        return summaries


def _drawn(tag: str, curves: list[Curve], title: str) -> list[values.Value]:
    # Importing matplotlib takes a while, and a regression never needs it.
    from tb_layerstats.figures.precision_recall import precision_recall_png

    groups = {f"pr_curve/{tag}": curves}
    if 1 < len(curves) <= MOST_CLASS_CURVES:
        groups |= {f"pr_curve/{tag}/class_{curve.label}": [curve] for curve in curves}
    return [
        values.image(f"precision_recall/{tag}", precision_recall_png(curves, title)),
        *(values.pr_curve(name, precision_recall.pooled(group)) for name, group in groups.items()),
    ]
