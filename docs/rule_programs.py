"""Makes a whole program of a rule's example, and trains it.

An example is a change to one sound program. Of that, only the parts that it leaves in use are kept.
"""

import ast
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import tb_layerstats as ls
from tb_layerstats.diagnosis.finding import format_findings

IMPORTS = """\
import torch
from torch import nn

import tb_layerstats as ls"""
MLP = """\
def mlp(depth=1, activation=nn.ReLU):
    hidden = [(nn.Linear(32 if i else 8, 32), activation()) for i in range(depth)]
    return nn.Sequential(*(layer for pair in hidden for layer in pair), nn.Linear(32, 3))"""
DEFAULTS = {
    "x": "torch.randn(640, 8)",
    "y": "x[:, :3].argmax(1)",
    "model": "nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))",
    "criterion": "nn.CrossEntropyLoss()",
}
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), 0.01)"
STEP = """\
optimizer.zero_grad()
loss = criterion(model(inputs), targets)
loss.backward()
optimizer.step()"""
VALIDATION = """\
model.eval()
with torch.no_grad():
    criterion(model(validation[0]), validation[1])
model.train()"""
LOOP = """\
with ls.watch(model, "runs/example", loss=criterion, probe_size=128) as recorder:
    for epoch in range({epochs}):
        for inputs, targets in zip(x.split(32), y.split(32)):"""


def needs_ranks(rule):
    return "torchrun" in rule.example


def program(rule, is_broken):
    twins = [_side(rule, each) for each in (True, False)]
    read = set.union(*(_names(ast.parse(twin), ast.Load) for twin in twins))
    replaced = set.intersection(*map(_set_before_use, twins))
    if "y" not in replaced:
        replaced.discard("x")

    defaults = [f"{name} = {value}" for name, value in DEFAULTS.items() if name not in replaced]
    parts = [IMPORTS, *[MLP] * ("mlp" in read)]
    if "train_step" in read:
        parts += [f"def train_step(inputs, targets):\n{_indented(STEP, 1)}"]
    parts += ["\n".join(["torch.manual_seed(0)", *defaults]), _side(rule, is_broken)]

    loop = [OPTIMIZER] * ("optimizer" not in replaced)
    loop += [LOOP.format(epochs="epochs" if "epochs" in replaced else 10)]
    has_own_step = "train_step" in read | replaced
    loop += [_indented("train_step(inputs, targets)" if has_own_step else STEP, 3)]
    if "validate" in replaced:
        loop += [_indented("with torch.no_grad():\n    validate()", 2)]
    elif "validation" in replaced:
        loop += [_indented(VALIDATION, 2)]
    elif "schedule" in replaced:
        loop += [_indented("schedule.step()", 2)]
    loop += [_indented("recorder.end_epoch()", 2)]
    return _spaced("\n\n".join(filter(None, [*parts, "\n".join(loop)])))


def train(rule, is_broken):
    """Runs the program as train.py in the working directory."""
    script = Path("train.py").absolute()
    script.write_text(program(rule, is_broken), encoding="utf-8")
    if needs_ranks(rule):
        torchrun = "torch.distributed.run", "--nproc-per-node=2", "--standalone", script.name
        subprocess.run([sys.executable, "-m", *torchrun], check=True)
    else:
        runpy.run_path(os.fspath(script))


def printed(rule):
    """What `check` prints of this rule, after `train`."""
    entries = ls.diagnose("runs/example", hints=True)
    return format_findings([entry for entry in entries if entry.rule == rule.name][:1])


def _side(rule, is_broken):
    kept, dropped = ("- ", "+ ") if is_broken else ("+ ", "- ")
    lines = textwrap.dedent(rule.example).strip().splitlines()
    return "\n".join(line.removeprefix(kept) for line in lines if not line.startswith(dropped))


def _names(tree, context):
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, context)}


def _set_before_use(code):
    read, replaced = set(), set()
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            replaced.add(statement.name)
        else:
            read |= _names(statement, ast.Load)
            replaced |= _names(statement, ast.Store) - read
    return replaced


def _indented(code, depth):
    return textwrap.indent(code, "    " * depth)


def _spaced(code):
    """Puts the usual blank lines around functions and classes, which the examples leave out."""
    lines = code.splitlines()
    blanks = dict.fromkeys(range(len(lines)), 0)
    blanks |= {number + 1: 1 for number, line in enumerate(lines) if not line}
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.ImportFrom):
            blanks[statement.end_lineno] = 1
        if isinstance(statement, ast.ClassDef):
            blanks |= {method.lineno - 1: 1 for method in statement.body[1:]}
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            after = statement.end_lineno + (not lines[statement.end_lineno])
            blanks |= {statement.lineno - 1: 2, after: 2}
    return "".join("\n" * blanks[n] + line + "\n" for n, line in enumerate(lines) if line)
