import json
from pathlib import Path

from tb_layerstats.selection import matches


def test_patterns_mean_what_they_mean_in_the_dashboard():
    """frontend/test/parts.test.ts holds the dashboard's filter to the same cases."""
    cases = json.loads((Path(__file__).parent / "fixtures/patterns.json").read_text("utf-8"))
    assert [c for c in cases if matches(c["pattern"], c["layer"], "weight") != c["matches"]] == []
