"""Carries the keywords of `auto` to a child that was not forked, in an environment variable."""

import base64
import contextlib
import pickle
from collections.abc import Mapping
from typing import Any

from tb_layerstats.faults import Faults

_MOST_BYTES = 4096
"""For each keyword. Linux starts no program with a variable of more than 128 kB."""


def pack(keywords: Mapping[str, Any]) -> dict[str, str]:
    """A value that cannot travel becomes the empty text. Data is never copied for this."""
    packed = dict.fromkeys(keywords, "")
    for name in keywords.keys() - {"data"}:
        with contextlib.suppress(Exception):
            if len(pickled := pickle.dumps(keywords[name])) <= _MOST_BYTES:
                packed[name] = base64.b64encode(pickled).decode()
    return packed


def unpack(packed: Mapping[str, str], faults: Faults) -> dict[str, Any]:
    keywords = {}
    for name, text in packed.items():
        try:
            keywords[name] = pickle.loads(base64.b64decode(text))
        except Exception:
            faults.warn(
                f"{name}= of auto() cannot be passed to this child process, which goes without "
                "it. Call auto() with it in the child too."
            )
    return keywords
