"""Writes docs/rules.md from the rules' files: `python -m docs.make_rules`."""

import inspect
import itertools
import re
import textwrap
from pathlib import Path

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.evidence import experiments, leaps
from tb_layerstats.diagnosis.rules.output_mismatch import ending_of

PAGE = Path(__file__).with_name("rules.md")
PROGRAM = """\
import torch
from torch import nn

import tb_layerstats as ls


def mlp(depth=1, activation=nn.ReLU):
    hidden = [(nn.Linear(32 if i else 8, 32), activation()) for i in range(depth)]
    return nn.Sequential(*(layer for pair in hidden for layer in pair), nn.Linear(32, 3))


def train_step(inputs, targets):
    optimizer.zero_grad()
    criterion(model(inputs), targets).backward()
    optimizer.step()


def validate():
    if validation:
        criterion(model.eval()(validation[0]), validation[1])
        model.train()


torch.manual_seed(0)
x = torch.randn(640, 8)
y = x[:, :3].argmax(1)
model, criterion = mlp(), nn.CrossEntropyLoss()
epochs, optimizer, validation = 10, None, None

# A rule's example goes here.

optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
with ls.watch(model, "runs/example", loss=criterion, probe_size=128) as recorder:
    for epoch in range(epochs):
        for batch in zip(x.split(32), y.split(32)):
            train_step(*batch)
        with torch.no_grad():
            validate()
        recorder.end_epoch()
"""
INTRODUCTION = f"""\
# Rules

<!-- `python -m docs.make_rules` writes this page from tb_layerstats/diagnosis/rules/. -->

These are the rules and hints of the [diagnosis](diagnosis.md), which also defines their
[terms](diagnosis.md#terms). Each comes with a change to this sound program. With the lines marked
`-` the program gets the finding, and with those marked `+` it does not.

```python
{PROGRAM}```
"""
THRESHOLD = re.compile(r"^([A-Z][A-Z_, ]* = [^#\n]*?)  # (.*)$", re.M)
BLAME = re.compile(r"\bblame\.([A-Z_]+)\b")
SHARED_BLAMES = {"leaps.found": leaps.blames, "ending_of": ending_of, "reader": experiments.reader}


def line_of(module):
    """A sentence on the lines that the rule's file blames, itself or by a shared function."""
    text = inspect.getsource(module)
    text += "".join(inspect.getsource(f) for name, f in SHARED_BLAMES.items() if f"{name}(" in text)
    words = [*dict.fromkeys(filter(None, (getattr(blame, n).words for n in BLAME.findall(text))))]
    if len(words) > 1:
        return f"Depending on the case, its line is where {', '.join(words[:-1])}, or {words[-1]}."
    return f"Its line is where {words[0]}." if words else "It gives no line."


def example(rule):
    return textwrap.dedent(rule.example).strip().splitlines()


def program(rule, is_broken):
    kept, dropped = ("- ", "+ ") if is_broken else ("+ ", "- ")
    lines = [line.removeprefix(kept) for line in example(rule) if not line.startswith(dropped)]
    return PROGRAM.replace("# A rule's example goes here.", "\n".join(lines))


def section(rule):
    module = inspect.getmodule(rule.check)
    facts = [f"**{rule.title}.** {'An' if rule.severity == 'error' else 'A'} {rule.severity}."]
    facts += [f"It needs `{'` or `'.join(rule.needs)}`."] * bool(rule.needs)
    facts += ["It is for PyTorch loops."] * (rule.framework == "torch")
    thresholds = [f"- `{a}`: {why}" for a, why in THRESHOLD.findall(inspect.getsource(module))]
    diff = [line if line.startswith(("- ", "+ ")) else f"  {line}" for line in example(rule)]
    parts = [
        f"### `{rule.name}`",
        " ".join(facts),
        module.__doc__.strip(),
        line_of(module),
        "\n".join(thresholds),
    ]
    return "\n\n".join([*filter(None, parts), "\n".join(["```diff", *diff, "```\n"])])


def page():
    stages = itertools.groupby(RULES.values(), lambda rule: rule.stage)
    groups = {f"The {stage}": list(rules) for stage, rules in stages} | {"Hints": HINTS.values()}
    parts = [INTRODUCTION]
    for heading, rules in groups.items():
        parts += [f"## {heading}\n", *map(section, rules)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
