"""Compares what a page shows with what the product prints."""

import difflib
import re

NUMBER = re.compile(r"[-−]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")
HEADING_OR_LINE = re.compile(r"^(?:error|warning|hint): \w+|^  \S+\.py:\d+ .*", re.M)


def assert_reads_alike(shown, printed, cure=""):
    """Rules and lines must be the same. Other processors round otherwise, which changes figures
    and now and then a clause, so nine words in ten must be. A first or last line of "..." stands
    for what the page leaves out."""
    message = f"{cure}\n{printed}"
    if shown.startswith("...\n"):
        shown = shown.removeprefix("...\n")
        printed = "".join(printed.splitlines(keepends=True)[-shown.count("\n") :])
    if shown.endswith("\n...\n"):
        shown = shown.removesuffix("...\n")
        printed = re.match(rf"(\s*\S+){{0,{len(shown.split())}}}", printed)[0]
    assert HEADING_OR_LINE.findall(shown) == HEADING_OR_LINE.findall(printed), message
    words = [NUMBER.sub("0", text).split() for text in (shown, printed)]
    assert difflib.SequenceMatcher(None, *words, autojunk=False).ratio() >= 0.9, message
