"""Puts the differences that `tb-layerstats compare` has found into words."""

from tb_layerstats.comparison.differences import in_words
from tb_layerstats.comparison.pair import Difference, Pair
from tb_layerstats.words import labelled, printable


def in_text(pair: Pair, found: list[Difference], base: str, other: str) -> str:
    first, last = pair.steps[[0, -1]].tolist()
    scope = f"Compared steps {first:,} to {last:,}." if last > first else f"Compared step {last:,}."
    runs = (base, pair.base), (other, pair.other)
    flaws = "".join(f"The log of {name} {run.flaw.value}. " for name, run in runs if run.flaw)
    start = flaws and f"{flaws}In what could be read, "
    if not found:
        return printable(f"{start}{other} differs from {base} no more than two seeds do. {scope}")
    rows = [("step", "layer", "statistic", "base", "other")]
    for each in found:
        where = "/".join(filter(None, [each.layer, each.tensor]))
        where = labelled(where, pair.kind_of(each.layer)) or "(whole model)"
        _, before, after = map(printable, in_words(each))
        rows.append((f"{each.step:,}", printable(where), each.statistic, before, after))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    step, where, statistic, before, after = rows[1]
    place = f", in {where}" if found[0].layer else ""
    lead = f"{other} parts from {base} at step {step}{place}: {statistic} is {after}, not {before}."
    return "\n".join([printable(start + lead), "", *table, "", scope])
