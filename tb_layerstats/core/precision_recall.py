"""Precision-recall for each classifying output: a statistic, an image, curves and a scalar."""

from collections.abc import Iterable

from tb_layerstats.core.calls import Head
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.stats import precision_recall
from tb_layerstats.stats.precision_recall import Curve, PrecisionRecall
from tb_layerstats.storage import summaries
from tb_layerstats.task.study import Scored

MOST_CLASS_CURVES = 10


class CurveCollector:
    def __init__(self) -> None:
        self._heads: dict[tuple[str, str], Head] = {}
        self._collectors: dict[tuple[str, str], PrecisionRecall | None] = {}
        self._has_left_out = False

    def wants(self, head: Head) -> bool:
        """False once the head's scores have proved to be of no use."""
        collector = self._collectors.get(head.output.key)
        return not collector.notes if collector else head.output.key not in self._heads

    def leave_out(self) -> None:
        """Notes that a head has too many scores to be added."""
        self._has_left_out = True

    def add(self, batches: Iterable[tuple[Head, Scored]]) -> None:
        for head, batch in batches:
            key = head.output.key
            if key not in self._heads:
                self._heads[key] = head
                task = head.task_for(batch)
                self._collectors[key] = (
                    None
                    if task == "regression"
                    else PrecisionRecall(task, head.logits, head.ignored_class)
                )
            if self._collectors[key] and batch.is_partial:
                self._collectors[key] = None
                self.leave_out()
            if collector := self._collectors[key]:
                collector.add(batch.targets, batch.scores, batch.keep)

    def finish(self, out: Measurement, statistic: str, source: str) -> list[summaries.Value]:
        """Adds the statistic to `out`, and returns the summaries."""
        values = []
        if self._has_left_out:
            out.note(
                f"Precision-recall is absent: beyond {precision_recall.EXACT_SCORES:,} scores, it "
                f"can follow at most {precision_recall.MAX_CLASSES:,} classes."
            )
        for (layer, name), collector in self._collectors.items():
            curves = collector.curves() if collector else []
            for note in collector.notes if collector else ():
                out.note(note)
            if collector and curves:
                average = precision_recall.macro_average(curves)
                out.add(self._heads[layer, name].output.describe(), {statistic: average})
                if out.wants_summaries:
                    title = f"{source}: {collector.examples:,} examples, step {out.moment.step:,}"
                    tag = layer if name == "output" else f"{layer}/{name}"
                    values.append(summaries.scalar(f"average_precision/{tag}", average))
                    values += _drawn(tag, curves, title)
        return values


def _drawn(tag: str, curves: list[Curve], title: str) -> list[summaries.Value]:
    # Importing Pillow's fonts takes a while, and a regression never needs them.
    from tb_layerstats.figures.precision_recall import precision_recall_png

    groups = {f"pr_curve/{tag}": curves}
    if 1 < len(curves) <= MOST_CLASS_CURVES:
        groups |= {f"pr_curve/{tag}/class_{curve.label}": [curve] for curve in curves}
    return [
        summaries.image(f"precision_recall/{tag}", precision_recall_png(curves, title)),
        *(
            summaries.pr_curve(name, precision_recall.pooled(group))
            for name, group in groups.items()
        ),
    ]
