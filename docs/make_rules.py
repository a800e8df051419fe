"""Writes the pages in docs/rules/ from the rules' files: `python -m docs.make_rules [NAME ...]`.

It trains each rule's broken program, to show the finding that it gets.
"""

import difflib
import inspect
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path

from docs.rule_programs import needs_ranks, printed, program, train
from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.evidence import experiments, leaps
from tb_layerstats.diagnosis.rules.output_mismatch import ending_of

FOLDER = Path(__file__).with_name("rules").absolute()
MADE = "<!-- `python -m docs.make_rules` writes this page from tb_layerstats/diagnosis/rules/. -->"
INTRODUCTION = f"""\
# Rules

{MADE}

Each finding names one of these rules of the [diagnosis](../diagnosis.md). A rule's page says what
it looks for, and has a broken program that you can run, its finding and its fix. The programs are
in PyTorch, and the rules apply to Keras too unless they say otherwise.

Trouble spreads from each stage to the later ones, so mend the earliest first. Hints point to what
is often but not always wrong, and `tb-layerstats check --hints` prints them.
"""
SEEN = """\
What was made before watching began is blamed where it is used, or has no line.
[`tb-layerstats run`](../run.md) watches from the program's start."""
THRESHOLD = re.compile(r"^([A-Z][A-Z_, ]* = [^#\n]*?)  # (.*)$", re.M)
BLAME = re.compile(r"\bblame\.([A-Z_]+)\b")
SHARED_BLAMES = {"leaps.found": leaps.blames, "ending_of": ending_of, "reader": experiments.reader}


def path_of(rule):
    return FOLDER / f"{rule.name}.md"


def shown(rule):
    """The finding on the rule's page as it stands."""
    return re.search(r"^```text\n(.*?)\n```", path_of(rule).read_text("utf-8"), re.M | re.S)[1]


def line_of(module):
    """The lines that the rule's file blames, itself or by a shared function."""
    text = inspect.getsource(module)
    text += "".join(inspect.getsource(f) for name, f in SHARED_BLAMES.items() if f"{name}(" in text)
    words = [*dict.fromkeys(filter(None, (getattr(blame, n).words for n in BLAME.findall(text))))]
    if len(words) > 1:
        places = ";\n".join(f"- {each}" for each in words)
        return f"Depending on the case, its line is where:\n\n{places}.\n\n{SEEN}"
    return f"Its line is where {words[0]}.\n\n{SEEN}" if words else "It gives no line."


def fix(rule):
    broken, mended = (program(rule, each).splitlines() for each in (True, False))
    _, _, _, *lines = difflib.unified_diff(broken, mended, n=2, lineterm="")
    text = "\n".join(f"{line[0]} {line[1:]}".rstrip() for line in lines)
    return text.strip("\n")


def page(rule, finding):
    module = inspect.getmodule(rule.check)
    is_hint = rule.name in HINTS
    facts = [f"A {'hint' if is_hint else 'rule'} about the {rule.stage},"]
    facts += ["for PyTorch loops." if rule.framework == "torch" else "for Keras and PyTorch."]
    facts += [f"It needs `{'` or `'.join(rule.needs)}`."] * bool(rule.needs)
    launcher = "torchrun --nproc-per-node 2" if needs_ranks(rule) else "python"
    thresholds = [f"- `{a}`: {why}" for a, why in THRESHOLD.findall(inspect.getsource(module))]
    parts = [
        f"# {rule.title}: `{rule.name}`",
        MADE,
        " ".join(facts),
        "## What it looks for",
        re.sub(r"\]\((?!https:)", "](../", module.__doc__.strip()),
        "## A broken program",
        f"Save this as `train.py`, and run `{launcher} train.py`.",
        f"```python\n{program(rule, is_broken=True)}```",
        f"Then `tb-layerstats check{' --hints' * is_hint} runs/example` says:",
        f"```text\n{finding}\n```",
        "## The fix",
        f"```diff\n{fix(rule)}\n```",
        "## The line that it blames",
        line_of(module),
        *["## Thresholds", "\n".join(thresholds)] * bool(thresholds),
        "[All rules](README.md) · [Their terms](../diagnosis.md#terms) · "
        f"[This rule's code](../../tb_layerstats/diagnosis/rules/{rule.name}.py)\n",
    ]
    return "\n\n".join(parts)


def index():
    stages = itertools.groupby(RULES.values(), lambda rule: rule.stage)
    groups = {f"The {stage}": list(rules) for stage, rules in stages} | {"Hints": HINTS.values()}
    parts = [INTRODUCTION]
    for heading, rules in groups.items():
        rows = [f"| [`{rule.name}`]({rule.name}.md) | {rule.title} |\n" for rule in rules]
        parts += [f"## {heading}\n", "".join(["| Rule | Finds |\n|---|---|\n", *rows])]
    return "\n".join(parts)


def main(names):
    rules = RULES | HINTS
    for rule in (rules[name] for name in names or rules):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            train(rule, is_broken=True)
            path_of(rule).write_text(page(rule, printed(rule)), encoding="utf-8")
            os.chdir(FOLDER)
    (FOLDER / "README.md").write_text(index(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
