"""Compares what a page shows with what the product prints."""

import difflib
import re

NUMBER = re.compile(r"[-−]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")
HEADING_OR_LINE = re.compile(r"^(?:error|warning|hint): \w+|^  \S+\.py:\d+ .*", re.M)


def assert_reads_alike(shown, printed, cure=""):
    """Rules and lines must be the same. Other processors round otherwise, which changes figures
    and now and then a clause, so nine words in ten must be."""
    message = f"{cure}\n{printed}"
    assert HEADING_OR_LINE.findall(shown) == HEADING_OR_LINE.findall(printed), message
    words = [NUMBER.sub("0", text).split() for text in (shown, printed)]
    assert difflib.SequenceMatcher(None, *words, autojunk=False).ratio() >= 0.9, message
