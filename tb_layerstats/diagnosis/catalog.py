"""Every rule and hint, found by listing the files in `rules/`."""

import importlib
import pkgutil
import typing

from tb_layerstats.diagnosis import rules
from tb_layerstats.diagnosis.rule import Rule, Stage


def _discovered() -> list[Rule]:
    names = [module.name for module in pkgutil.iter_modules(rules.__path__)]
    found = [getattr(importlib.import_module(f"{rules.__name__}.{name}"), name) for name in names]
    return sorted(found, key=lambda rule: (typing.get_args(Stage).index(rule.stage), rule.name))


_ALL = _discovered()
RULES = {rule.name: rule for rule in _ALL if rule.severity != "hint"}
HINTS = {rule.name: rule for rule in _ALL if rule.severity == "hint"}
