"""Tells a run's notes where the layers of its model were made and set up."""

from collections.abc import Iterable

import torch
from torch import nn

from tb_layerstats.backends.torch import making, private
from tb_layerstats.backends.torch.model import conventions
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site


def note_layers(tree: ModuleTree) -> None:
    """An initializer shows only until the first update."""

    def note(site: Site, line: Line | None, layer: str = "") -> None:
        if line:
            tree.sources.note(site, line, layer)

    note(Site.LOADED, line_of_models(tree, Site.LOADED))
    for node in tree.nodes():
        if isinstance(node.module, torch.jit.ScriptModule):  # It was made by scripting another.
            continue
        note(Site.MADE, made := making.line_at(Site.MADE, node.module), node.name)
        if conventions.is_sequence_first(node.module):
            note(Site.MIXING, made, node.name)
        own = private.own_parameters(node.module)
        own = {name: each for name, each in own.items() if not nn.parameter.is_lazy(each)}
        for name, parameter in own.items():
            if parameter.ndim > 1 or "bias" in name:
                site = Site.BIAS if "bias" in name else Site.WEIGHTS
                note(site, making.initializer_of(parameter), node.name)
        if any(each.dtype in making.NARROW for each in own.values()):
            note(Site.PRECISION, _inherited(Site.PRECISION, node) or made, node.name)
        if not all(each.requires_grad for each in own.values()):
            note(Site.FROZEN, _inherited(Site.FROZEN, node), node.name)


def line_of_models(tree: ModuleTree, site: Site) -> Line | None:
    """Where something was last done to the models or their wrappers, if that is one line."""
    models = tree.models.values()
    return _only(making.line_at(site, m) for m in (*models, *map(private.unwrapped, models)))


def _inherited(site: Site, node: TorchNode) -> Line | None:
    above = [node]
    while parent := above[-1].parent:
        above.append(parent)
    return _only(making.line_at(site, each.module) for each in above)


def _only(lines: Iterable[Line | None]) -> Line | None:
    known = set(filter(None, lines))
    return known.pop() if len(known) == 1 else None
