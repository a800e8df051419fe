"""The pages that teach: the rules' pages, the tutorials and the guides."""

from docs import make_rules
from tb_layerstats.diagnosis.catalog import HINTS, RULES


def test_the_rules_pages_are_made_from_their_files():
    pages = {path.stem: path.read_text("utf-8") for path in make_rules.FOLDER.iterdir()}
    assert pages.pop("README") == make_rules.index(), "python -m docs.make_rules"
    assert pages.keys() == RULES.keys() | HINTS.keys()
    for name, rule in (RULES | HINTS).items():
        made = make_rules.page(rule, make_rules.shown(rule))
        assert pages[name] == made, f"python -m docs.make_rules {name}"
